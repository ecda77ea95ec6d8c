"""Reading a mapping by a rule for each key."""

from collections.abc import Callable, Mapping

from tokenway.errors import ConfigError
from tokenway_common.config.deployment.draft import Draft
from tokenway_common.config.reading.document import Node
from tokenway_common.config.reading.suggestions import nearest

Rule = str | Callable[[Node], object]
"""What to do with a field: a path in `ModelConfig` to copy it to, or a function."""


class FieldReader:
    """Every field is honoured, refused by name, or noted as meaning something only to Ray."""

    def __init__(self, problems: list[str], notices: list[str]) -> None:
        self.problems, self.notices = problems, notices

    def read(self, node: Node, rules: Mapping[str, Rule], draft: Draft | None = None) -> None:
        try:
            fields = list(node.items())
        except ConfigError as error:
            self.problems += error.problems
            return
        for key, child in fields:
            rule = rules.get(key)
            try:
                if rule is None:
                    raise ConfigError(f"{child.place}: unknown key{nearest(key, rules)}")
                if not isinstance(rule, str):
                    rule(child)
                elif draft:
                    draft.set(rule, child)
            except ConfigError as error:
                self.problems += error.problems

    def ray_only(self, node: Node) -> None:
        self.notices.append(f"{node.place}: means something only to Ray")

    def ray_only_rules(self, *names: str) -> dict[str, Rule]:
        return dict.fromkeys(names, self.ray_only)

    def refuse(self, node: Node) -> None:
        if node.value not in ({}, [], False, ""):
            raise ConfigError(f"{node.place}: is not supported")
