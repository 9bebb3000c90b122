"""What a program needs to declare an algorithm's fields and their valid ranges."""

from lsvi_jax.blocks.protocol import ABOVE_ONE as ABOVE_ONE
from lsvi_jax.blocks.protocol import ANY as ANY
from lsvi_jax.blocks.protocol import COUNT as COUNT
from lsvi_jax.blocks.protocol import FRACTION as FRACTION
from lsvi_jax.blocks.protocol import NON_NEGATIVE as NON_NEGATIVE
from lsvi_jax.blocks.protocol import OPEN_PROBABILITY as OPEN_PROBABILITY
from lsvi_jax.blocks.protocol import POSITIVE as POSITIVE
from lsvi_jax.blocks.protocol import PROBABILITY as PROBABILITY
from lsvi_jax.blocks.protocol import REAL as REAL
from lsvi_jax.blocks.protocol import Range as Range
from lsvi_jax.blocks.protocol import traced as traced
