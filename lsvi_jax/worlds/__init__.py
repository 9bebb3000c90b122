"""Models as compiled code sees them: the playing of an episode, and its exact regret."""
