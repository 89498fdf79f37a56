"""The stages that put states, and their derivatives in time, on the nodes from which readings are interpolated."""

from collections.abc import Sequence

from retrodict.language.tree import Apply, Name, Node
from retrodict.models.solver.finite_volume.scheme import Scheme
from retrodict.models.solver.shared.stages import Stage


class Reading:
    def __init__(self, scheme: Scheme, uses: Sequence[Apply]) -> None:
        form = scheme.form
        trees = [form.tree_of(use) for use in uses]
        self.trees = list(dict.fromkeys(trees))
        self.tree_of_use = [self.trees.index(tree) for tree in trees]
        self.computed = [tree for tree in self.trees if tree not in form.components]
        self.in_cells = scheme.in_cells(self.computed)
        names: list[Node] = [Name(f"node:{index}") for index in range(len(self.trees))]
        self.on_nodes = Stage(names, names)
        self.stages = [*scheme.pipeline(self.in_cells), self.on_nodes]
