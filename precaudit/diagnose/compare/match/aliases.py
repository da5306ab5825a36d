"""What one rank's tensors and modules are called in the other run."""

from dataclasses import dataclass, field

Path = tuple[str, ...]


@dataclass
class Names:
    """Those of one rank."""

    tensors: dict[str, str] = field(default_factory=dict)
    modules: dict[Path, Path] = field(default_factory=dict)

    @property
    def renames(self) -> bool:
        return any(old != new for old, new in self.tensors.items())

    def by_module(self, name: str) -> str:
        """Of a tensor, or of an `<in>` or `<out>`: by the innermost module around it that was paired."""
        path = path_of(name)
        for length in range(len(path) - 1, -1, -1) if self.renames else ():
            if (known := self._module(path[:length])) is not None:
                return ".".join((*known, *path[length:]))
        return name

    def module(self, name: str) -> str:
        return self.by_module(f"{name}.<out>").rpartition(".")[0] if name else name

    def boundary(self, name: str, label: str) -> str:
        """One whose name another takes gets a name that the other run lacks."""
        new = self.by_module(name)
        is_guess = path_of(name)[:-1] not in self.modules
        return f"{name} (of {label})" if is_guess and path_of(new)[:-1] in self.modules.values() else new

    def _module(self, path: Path) -> Path | None:
        if path in self.modules or not path or not path[-1].isdigit():
            return self.modules.get(path)
        # A layer without telling weights is as far from its nearest sibling in both runs.
        siblings = [
            (int(path[-1]) - int(old[-1]), new)
            for old, new in self.modules.items()
            if old and new and old[:-1] == path[:-1] and old[-1].isdigit() and new[-1].isdigit()
        ]
        if not siblings:
            return None
        # Of two that are equally near, it belongs with the one before it, as an activation does.
        distance, new = min(siblings, key=lambda sibling: (abs(sibling[0]), sibling[0] < 0))
        return (*new[:-1], str(int(new[-1]) + distance))


def path_of(name: str) -> Path:
    return tuple(filter(None, name.split(".")))
