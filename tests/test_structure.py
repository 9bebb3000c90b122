"""What the manual says of the package itself: its imports, its public names and their help."""

import ast
import collections
import graphlib
import inspect
import re
import types
from pathlib import Path

import lsvi_jax as lj

PACKAGE, DOCS = Path(lj.__file__).parent, Path(__file__).parents[1] / "docs"
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def nodes(path):
    return ast.walk(ast.parse(path.read_text("utf-8")))


def imported(path):
    """Yield the package's files that one imports, also inside a function or only for types."""
    for node in nodes(path):
        names = []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names = [x.value for x in node.args if isinstance(x, ast.Constant)]
        for name in (x.removeprefix("lsvi_jax.") for x in names if x.startswith("lsvi_jax.")):
            # The package's own __init__.py imports nothing until a name is used.
            yield from [x for x in (name, name.rpartition(".")[0]) if x in FILES][:1]


IMPORTS = {name: set(imported(path)) for name, path in FILES.items()}


def test_no_files_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # raises on a circle
    assert order.index("kernels.ridge") < order.index("agents.lsvi") < order.index("sweeps.sweep")


def test_a_part_imports_only_those_before_it_in_the_manual_s_table():
    table = (DOCS / "architecture.md").read_text("utf-8").split("## The parts")[1].split("##")[0]
    parts = re.findall(r"`(\w+)(?:/|\.py)`", "".join(re.findall(r"(?m)^\|[^|]*", table)))
    rank = {name: parts.index(name.partition(".")[0]) for name in FILES if name[0] != "_"}
    rank["backends.internals"] = -1
    backwards = [(a, b) for a in rank for b in IMPORTS[a] if rank[b] > rank[a]]
    assert not backwards
    assert not IMPORTS["reference"]


def test_only_one_file_has_jax_s_unstable_names():
    unstable = re.compile(r"\bjax\.(core|_src|extend|interpreters|experimental)\b|\bjaxlib\.[a-z]")
    found = [name for name, path in FILES.items() if unstable.search(path.read_text("utf-8"))]
    assert found == ["backends.internals"]


def test_only_the_three_files_that_the_manual_names_read_a_jaxpr():
    section = (DOCS / "architecture.md").read_text("utf-8").split("JAX's internals")[1]
    named = re.findall(r"(?m)^- `([\w/]+)\.py`", section.split("##")[0])
    insides = {"jaxpr", "eqns", "invars", "outvars", "constvars"}
    found = {
        name.replace(".", "/")
        for name, path in FILES.items()
        if any(isinstance(x, ast.Attribute) and x.attr in insides for x in nodes(path))
    }
    assert len(named) == 3
    assert found == set(named)


def test_no_two_classes_share_a_name():
    classes = (x for path in FILES.values() for x in nodes(path) if isinstance(x, ast.ClassDef))
    counts = collections.Counter(x.name for x in classes)
    assert counts["LinearMDP"] == 1
    assert not [name for name, count in counts.items() if count > 1]


def test_the_files_that_the_manual_names_exist():
    named = [
        (page.name, name)
        for page in DOCS.glob("*.md")
        for name in re.findall(r"`(?:python )?([a-z.]+/[a-z0-9_/]+\.py)\b", page.read_text("utf-8"))
    ]
    assert len(named) > 10
    assert not [x for x in named if not any((r / x[1]).exists() for r in (PACKAGE, DOCS.parent))]


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [
        (page.name, page.parent / path if path else page, anchor)
        for page in (DOCS.parent / "README.md", *DOCS.glob("*.md"))
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8"))
    ]
    assert len(links) > 50
    assert not [x for x in links if not x[1].exists() or (x[2] and x[2] not in anchors(x[1]))]


def exported(module):
    for name in module.__all__:
        yield name, (found := getattr(module, name))
        if isinstance(found, types.ModuleType):
            yield from exported(found)


def test_the_reference_lists_every_public_name():
    page = (DOCS / "api.md").read_text("utf-8")
    assert not [name for name, _ in exported(lj) if not re.search(rf"`{name}[`(]", page)]


def members(kind):
    for name in dir(kind):
        member = getattr(kind, name)
        own = inspect.isroutine(member) and not inspect.ismethoddescriptor(member)
        if (own or isinstance(member, property)) and not name.startswith(("_", "tree_")):
            yield f"{kind.__name__}.{name}", member


def test_every_public_name_has_help_that_names_its_arguments():
    public = dict(exported(lj))
    for kind in filter(inspect.isclass, list(public.values())):
        public.update(members(kind))
    made_for_you, missing = (lj.Plan, lj.Regression, lj.Ridge, lj.Task), []
    for name, thing in public.items():
        text = inspect.getdoc(thing) or ""
        if not text or text.startswith(f"{name}("):  # a dataclass makes one up from its signature
            missing.append(name)
        elif callable(thing) and thing not in made_for_you:
            words = {"self", *re.findall(r"\w+", text)}
            arguments = inspect.signature(thing).parameters
            missing += [f"{name}({x})" for x in arguments if x not in words and x[0] != "_"]
    assert {"sweep", "river_swim", "Study.to_latex", "Ridge.empty"} <= public.keys()
    assert not missing
