"""What one rank's tensors and modules are called in the other run."""

from dataclasses import dataclass, field

Path = tuple[str, ...]


@dataclass
class Names:
    """Those of one rank."""

    tensors: dict[str, str] = field(default_factory=dict)
    modules: dict[Path, Path] = field(default_factory=dict)

    def learn(self, old: str, new: str) -> None:
        """Two modules hold one tensor. Those around them correspond too, as far as their names do."""
        ours, theirs = path_of(old), path_of(new)
        self.modules.setdefault(ours, theirs)
        while ours != theirs and ours and theirs and ours[-1] == theirs[-1]:
            ours, theirs = ours[:-1], theirs[:-1]
            self.modules.setdefault(ours, theirs)

    def of(self, name: str) -> str:
        """Of a tensor, or of a module's `<in>` or `<out>`."""
        if name in self.tensors:
            return self.tensors[name]
        path = path_of(name)
        for length in range(len(path) - 1, -1, -1) if self.tensors else ():
            if (known := self._module(path[:length])) is not None:
                return ".".join((*known, *path[length:]))
        return name

    def module(self, name: str) -> str:
        return self.of(f"{name}.<out>").rpartition(".")[0] if name else name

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
        distance, new = min(siblings, key=lambda sibling: abs(sibling[0]))
        return (*new[:-1], str(int(new[-1]) + distance))


def path_of(name: str) -> Path:
    return tuple(filter(None, name.split(".")))
