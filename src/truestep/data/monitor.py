"""Notices when a data set differs from a checkpoint's or another rank's, or a hook changes it."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from truestep.data.attributes import HookEdits
from truestep.data.content_hash import FULL_BUDGET, QUICK_BUDGET, Hashes, hash_contents
from truestep.data.fingerprint import (
    Fingerprint,
    changed_fields,
    changed_sample,
    data_changed,
    difference,
)
from truestep.data.from_dataloader import Source
from truestep.distributed.group import Group
from truestep.errors import UsageError
from truestep.utils.messages import warn

_WAIT_SECONDS = 0.2
"""Most data is hashed within this time, and an edited set is then refused before any step."""


class DataMonitor:
    """Keeps the fingerprint of the data as it was first given, and the edits that hooks make.

    The contents are hashed in a thread, so that a large data set does not delay training. An
    attribute that changes during the run, such as a cache, does not identify the data. Quick
    hashes from before and after find such attributes, and they are left out.
    """

    def __init__(
        self,
        source: Source,
        ranks: Group,
        name: str,
        training: bool,
        hash_samples: Callable[[Callable[[], Hashes] | None], Fingerprint],
    ) -> None:
        # An evaluation collate may know about other splits, as one that filters rankings does.
        self._hash = functools.partial(
            hash_contents, source.data, source.collate if training else None
        )
        self._source = source
        self._ranks = ranks
        self._name = name
        # A weak reference, so that a loader that is dropped ends its workers at once.
        self._hash_samples: Any = weakref.WeakMethod(hash_samples)
        self._thread: threading.Thread | None = None
        self._samples: Fingerprint = {}
        self._contents: Hashes = {}
        self._unstable: set[str] = set()
        self._saved: Fingerprint | None = None
        """The checkpoint's fingerprint, until all of it has been compared."""
        self.edits = HookEdits(source.data, source.collate)
        self.between_epochs = True
        """Changes count as a hook's only while this is set, since no samples are being read."""

    def fingerprint(self, wait: bool) -> Fingerprint:
        """Its `contents` are None if they are still being hashed and `wait` is false."""
        thread = self._thread or self._start()
        self.record_edits()
        if wait:
            thread.join()
            self._exclude_changed(self._hash(QUICK_BUDGET))
        contents = None
        if not thread.is_alive():
            contents = {k: v for k, v in self._contents.items() if k not in self._unstable}
        edits = {"unstable": sorted(self._unstable), "hook_edits": self.edits.changes}
        return {**self._samples, "contents": contents, **edits}

    def gather(self, wait: bool) -> list[Fingerprint]:
        """Every rank's fingerprint. Refuses data that is not the checkpoint's or rank 0's."""
        own, saved = self.fingerprint(wait), self._saved
        gathered = self._ranks.all_gather_object((own, difference(saved, own)))
        for rank, (other, change_since_saved) in enumerate(gathered):
            if change_since_saved:
                raise data_changed(self._name, change_since_saved)
            if not self._source.sharded and (change := difference(gathered[0][0], other)):
                raise UsageError(
                    f"{self._name} differs between rank 0 and rank {rank}: {change}. Give every "
                    "rank the whole data set, built with the same seed; or wrap each rank's own "
                    "part in ts.Sharded."
                )
        if saved is not None and own["contents"] is not None:
            self._saved = None
            if rounded := [name for name, _ in changed_fields(saved, own)]:
                warn(
                    f"In {self._name}, {', '.join(rounded)} has other float rounding than when the "
                    "run was saved, so this run will match an unbroken one only up to rounding."
                )
        return [fingerprint for fingerprint, _ in gathered]

    def resume(self, saved: Fingerprint | None) -> None:
        """Compare what is hashed so far with a checkpoint's data, and redo the hooks' edits."""
        self._saved = saved
        self.gather(wait=False)
        if saved is None:
            return
        self._unstable.update(saved.get("unstable", []))
        if "edited_samples" in saved:
            self._samples |= {key: saved[key] for key in ("samples", "edited_samples")}
            self.edits.changes = saved["hook_edits"]
            self.edits.apply()

    @property
    def was_edited(self) -> bool:
        return "edited_samples" in self._samples

    def record_edits(self, always_read: bool = False) -> None:
        """Note what hooks have changed. `always_read` also finds a change to a global."""
        if self._thread is None or not self.between_epochs:
            return
        attributes_changed = self.edits.update()
        if attributes_changed or always_read:
            samples = self._read_samples()["samples"]
            samples_changed = changed_sample(self._samples["samples"], samples)
            if attributes_changed or samples_changed or self.was_edited:
                self._samples["edited_samples"] = samples

    def check_edits_restored(self) -> None:
        """After a resume, refuse a data set that is not as the hooks had left it."""
        missing = self.edits.names(only_missing=True)
        if changed_sample(self._samples["edited_samples"], self._read_samples()["samples"]):
            missing = missing or self.edits.names() or ["the samples"]
        if missing:
            raise UsageError(
                f"A hook had changed {', '.join(missing)} of {self._name}, which a checkpoint "
                "cannot restore. Make that change in `on_fit_start` too, or have the hook set a "
                "plain attribute of the data set, such as a number."
            )

    def _start(self) -> threading.Thread:
        hash_all, contents, cancel = self._hash, self._contents, threading.Event()
        self._first_quick_hash = self._hash(QUICK_BUDGET)
        thread = threading.Thread(
            target=lambda: contents.update(hash_all(FULL_BUDGET, cancel)), daemon=True
        )
        thread.start()
        weakref.finalize(self, _cancel, thread, cancel)
        thread.join(_WAIT_SECONDS)
        self._samples, self._thread = self._read_samples(), thread
        return thread

    def _read_samples(self) -> Fingerprint:
        self.edits.take_snapshot()
        # The first time, the contents are hashed again in the process that reads the samples.
        quick_hash = None if self._thread else functools.partial(self._hash, QUICK_BUDGET)
        samples: Fingerprint = self._hash_samples()(quick_hash)
        self.edits.ignore_changes()
        if "quick_hash" in samples:
            self._exclude_changed(samples.pop("quick_hash"))
        return samples

    def _exclude_changed(self, quick_hash: Hashes) -> None:
        for name in self._first_quick_hash.keys() | quick_hash.keys():
            if self._first_quick_hash.get(name) != quick_hash.get(name):
                self._unstable.add(name)


def _cancel(thread: threading.Thread, cancel: threading.Event) -> None:
    """A thread that is still inside torch when Python exits would abort the process."""
    cancel.set()
    if thread is not threading.current_thread():
        thread.join(1)
