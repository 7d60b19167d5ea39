"""The plan in force in this process."""

import functools
import os
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hal.backend import discovery
from hal.backend.kernel import Determinism
from hal.base import memo, storage
from hal.base.logs import info_once, warn_once
from hal.errors import ArgumentError, PlanError
from hal.op.arguments import Case, label
from hal.op.call import Call
from hal.plans import buckets, edits
from hal.plans import format as plan_format
from hal.plans.format import Entry, entry_key
from hal.platforms import Platform

Entries = dict[Hashable, Entry]


def _by_key(entries: Iterable[Entry]) -> Entries:
    return {entry.key: entry for entry in entries}


def _shape_key(entry: Entry) -> Hashable:
    return entry_key(entry.op, entry.device, edits.shape_of(entry.bucket))


@dataclass
class Store:
    loaded: Entries = field(default_factory=dict)
    """From files that the user named: the only ones that count in the deterministic modes."""
    measured: Entries = field(default_factory=dict)
    """Tuned in this process, and since any file that has the same bucket was loaded."""
    cached: Entries = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.ops: set[str] = set()
        self._keys_by_shape: dict[Hashable, tuple[Hashable, ...]] = {}
        self._index(self.everything().values())

    def load(self, entries: Entries) -> None:
        self.loaded = {**self.loaded, **entries}
        shapes = {_shape_key(entry) for entry in entries.values()}
        self.measured = {key: entry for key, entry in self.measured.items() if _shape_key(entry) not in shapes}
        self._index(entries.values())

    def add(self, entry: Entry) -> None:
        self.measured = {**self.measured, entry.key: entry}
        self._index([entry])

    def _index(self, entries: Iterable[Entry]) -> None:
        for entry in entries:  # New tuples, since other threads read without the lock.
            self.ops.add(entry.op)
            shape = _shape_key(entry)
            self._keys_by_shape[shape] = tuple({*self._keys_by_shape.get(shape, ()), entry.key})

    def in_bucket(self, call: Call, platform: Platform, determinism: Determinism = "none") -> list[Entry]:
        """The entries of the call's shape bucket. Where a named plan has one, the cache has no say."""
        keys = self._keys_by_shape.get(entry_key(call.op.name, str(platform), call.bucket), ())
        loaded, measured = self.loaded, self.measured if determinism == "none" else {}
        kept = loaded if determinism != "none" or any(key in loaded for key in keys) else self.cached
        return [entry for key in keys if (entry := measured.get(key) or kept.get(key))]

    def not_overruled(self) -> Entries:
        """The cached entries of the shape buckets that no named plan has."""
        named = {_shape_key(entry) for entry in self.loaded.values()}
        return {key: entry for key, entry in self.cached.items() if _shape_key(entry) not in named}

    def everything(self) -> Entries:
        return {**self.not_overruled(), **self.loaded, **self.measured}


@dataclass(frozen=True)
class Agreement:
    """What `share_plan` settled for one platform."""

    store: Store
    kernels: dict[tuple[str, str], dict[str, str]]
    """Those that all ranks have, by op and id, each with what any rank's build refuses."""


agreements: dict[Platform, Agreement] = {}
_lock = memo.ForkSafeLock()


def cache_file() -> Path:
    return storage.cache_dir() / "plan.json"


@functools.cache
def _opened() -> Store:
    named = os.environ.get("HAL_PLAN", "").strip()
    loaded, cached = _read_named(named) if named else {}, {}
    if os.path.exists(cache_file()):
        try:
            cached = _by_key(plan_format.read(cache_file()))
        except PlanError as error:
            warn_once(f"{error}; going on without the cached plan")
    return Store(loaded=loaded, cached=cached)


def local() -> Store:
    with _lock:
        return _opened()


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"expected the path of a plan file, got {path!r}")
    return Path(os.path.expanduser(path))


def _read_named(path: object) -> Entries:
    """Entries that no call can match are kept, since a later release may know them, but they are reported."""
    entries = plan_format.read(_as_path(path))
    for (op, problem), numbers in edits.problems([(entry.op, entry.bucket) for entry in entries]).items():
        alike = f"; likewise {len(numbers) - 1} more, up to entry {numbers[-1]}" * (len(numbers) > 1)
        warn_once(f"entry {numbers[0]} of the plan {path}, for {op}, is not applied: {problem}{alike}")
    return _by_key(entries)


def load_plan(path: str | os.PathLike[str]) -> None:
    """Put a plan file in force. Each entry is checked for eligibility when it is used."""
    discovery.backends()  # They import their ops, by which buckets are read.
    entries = _read_named(path)
    with _lock:
        for store in (local(), *(agreement.store for agreement in agreements.values())):
            store.load(entries)
    memo.forget_choices()


def save_plan(path: str | os.PathLike[str]) -> None:
    """Write the plan in force, merged into the plan that the file already holds."""
    entries = local().everything()
    for platform, agreement in agreements.items():
        entries = {key: entry for key, entry in entries.items() if entry.device != str(platform)}
        entries.update(agreement.store.everything())
    plan_format.merge_into(_as_path(path), entries.values())


def record(entry: Entry, is_lasting: bool = True) -> None:
    with _lock:
        local().add(entry)
    memo.forget_choices()
    try:
        if is_lasting:
            plan_format.merge_into(cache_file(), [entry], is_cache=True)
    except PlanError as error:
        info_once(f"the tuned plan is not kept for later starts: {error}", key="unwritable plan")


def version_changes(entry: Entry, versions: Mapping[str, str]) -> str:
    changed = (name for name, then in entry.versions.items() if versions.get(name, then) != then)
    return ", ".join(f"{name} {entry.versions[name]} (here {versions[name]})" for name in changed)


def bucket_for(call: Call, platform: Platform, measured: Collection[str]) -> Case:
    """For the entry of a new measurement of these kernels."""
    return buckets.bucket_for(call, platform, set(measured), local().in_bucket(call, platform))


def tuned_for(call: Call, platform: Platform) -> Entry | None:
    """This process's entry for the call, unless it only has to make do with another call's."""
    entry = buckets.nearest(local().in_bucket(call, platform), call, platform)
    return entry if entry and buckets.speaks_for(entry, call, platform) else None


def winner_refuses(call: Call, platform: Platform) -> bool:
    """Whether the entry that the call would take was won by a kernel that it cannot have."""
    entry = buckets.nearest(local().in_bucket(call, platform), call, platform)
    return entry is not None and entry.winner in buckets.refusing(call, platform)


def _in_force(platform: Platform) -> Store:
    return agreements[platform].store if platform in agreements else local()


def has_entries(op: str, platform: Platform) -> bool:
    return op in _in_force(platform).ops


def winners(platform: Platform) -> set[tuple[str, str]]:
    """By op and kernel id."""
    return {(e.op, e.winner) for e in _in_force(platform).everything().values() if e.device == str(platform)}


def entries_for(
    call: Call, platform: Platform, determinism: Determinism, versions: Mapping[str, str]
) -> tuple[list[Entry], list[str]]:
    """The entries that count for this call, and notes on what does not match."""
    store = _in_force(platform)
    op, device = call.op.name, str(platform)
    if determinism == "batch":
        batch_dims = call.op.batch_dims
        fixed = {name: value for name, value in call.bucket.items() if name not in batch_dims}
        entries = [
            entry
            for entry in store.loaded.values()
            if (entry.op, entry.device) == (op, device)
            and fixed == {name: value for name, value in edits.shape_of(entry.bucket).items() if name not in batch_dims}
        ]
        entries = buckets.with_same_settings(entries, call) or entries
    else:
        found = buckets.nearest(store.in_bucket(call, platform, determinism), call, platform)
        entries = [found] if found else []

    notes = []
    for entry in list(entries):
        changes = version_changes(entry, versions)
        if changes and store.cached.get(entry.key) is entry:
            entries.remove(entry)
            notes.append(f"the cached plan was tuned with {changes}, so it is not applied; tune again")
        elif changes:
            notes.append(f"the plan was tuned with {changes}; it is applied where its kernels are eligible")
    if not entries and not notes:
        devices = {entry.device for entry in store.loaded.values() if entry.op == op}
        if devices and device not in devices:
            notes.append(f"the plan was tuned on {', '.join(sorted(devices))}, not {device}, so it is not applied")
        elif devices:
            note = f"the plan has no entry for these sizes, dtypes and options ({label(call.bucket)})"
            info_once(f"{op}: {note}")
            return [], [note]
    for note in notes:
        warn_once(f"{op}: {note}")
    return entries, list(dict.fromkeys(notes))


def reset() -> None:
    _opened.cache_clear()
    agreements.clear()
