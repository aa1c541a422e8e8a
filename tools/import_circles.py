"""A contract for import-linter, which pyproject.toml names: no circle of imports is larger than `most_files`."""

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class SmallCircles(Contract):
    """Imports inside functions and for typing count. Those of `facade`, which gathers the public names, do not."""

    most_files = fields.StringField()
    facade = fields.StringField()

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        for imported in graph.find_modules_directly_imported_by(self.facade):
            graph.remove_import(importer=self.facade, imported=imported)
        circles, unseen = [], set(graph.modules)
        while unseen:
            module = unseen.pop()
            circle = {module} | (graph.find_upstream_modules(module) & graph.find_downstream_modules(module))
            unseen -= circle
            if len(circle) > int(self.most_files):
                circles.append({name: graph.find_modules_directly_imported_by(name) & circle for name in circle})
        return ContractCheck(kept=not circles, metadata={"circles": circles})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for circle in check.metadata["circles"]:
            output.print_error(f"These {len(circle)} files import each other:")
            for name, imported in sorted(circle.items()):
                output.print_error(f"  {name} -> {', '.join(sorted(imported))}", bold=False)
