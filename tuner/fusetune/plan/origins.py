"""Notes where a sweep's kernels came from, and finds them there again."""

import shlex
import uuid
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import parse_qs

from fusetune.plan.grids import Found, locate, names_file
from fusetune.plan.jobs import Job
from fusetune.plan.trust import Refused, Trust, write_recording
from fusetune_core.errors import InputError
from fusetune_core.origins import Origin
from fusetune_core.shapes import RECORDED, Recording, read_recording
from fusetune_core.types import Problem
from fusetune_kernels.external.adopted.recorded import Choices, from_reference, recorded_kernels, reference_to
from fusetune_kernels.registry import kernel_names


def origins_of(jobs: Sequence[Job], user: str) -> list[Origin]:
    """One for each kernel that its name alone does not find."""
    problems: dict[str, list[Problem]] = defaultdict(list)
    for job in jobs:
        problems[job.reference].append(job.problem)
    origins, read = [], cache(read_recording)
    for reference, own in problems.items():
        if reference.startswith(RECORDED):
            kernel = from_reference(reference)
            with warnings.catch_warnings(action="ignore"):  # planning has told of any torn line
                recorded = read(_file_of(reference)).launches
            names = {name for problem in own for replay in kernel.launches[problem] for name in replay.names}
            choices = {
                "expand": kernel.choices.expand,
                "exclude": sorted(kernel.chosen(kernel.choices.exclude) & names),
                "include": sorted(kernel.chosen(kernel.choices.include) & names),
            }
            origins.append(Origin(kernel.name, user, "", choices, {problem: recorded[problem] for problem in own}))
        elif names_file(reference):
            origins.append(Origin(own[0].kernel, user, reference))
    return origins


def _file_of(reference: str) -> str:
    return parse_qs(reference.removeprefix(RECORDED), errors="surrogateescape")["file"][0]


@dataclass(frozen=True)
class Finder:
    """Finds a kernel by the name that its results have. `folder` takes the files that workers will read.

    A name may come from a server, so it is never taken for a file. Only `user`'s own origins are loaded unasked.
    """

    origins: Sequence[Origin]
    user: str
    trust: Trust
    choices: Choices
    folder: Path

    def find(self, name: str) -> Found:
        """Raises InputError with the reason."""
        known = sorted((each for each in self.origins if each.kernel == name), key=lambda each: each.user == self.user)
        if known and known[-1].user == self.user and known[-1].reference:
            return self._in_file(known[-1])
        if name in kernel_names():
            return locate(name)
        if recorded := [each for each in known if each.launches]:
            return self._recorded(recorded)
        if known:
            last = known[-1]
            raise InputError(f"{last.user} tuned it. To load their file, add --kernel {shlex.quote(last.reference)}")
        raise InputError(
            "the database does not say where it is. Add --kernel FILE.py:NAME, or --kernel shapes.jsonl for a library's"
        )

    def _in_file(self, origin: Origin) -> Found:
        try:
            found = locate(origin.reference)
            if found.kernel.name != origin.kernel:
                raise InputError(f"{origin.reference} is now called {found.kernel.name}")
        except InputError as error:
            raise InputError(f"{error}. If it has moved, add --kernel FILE.py:NAME") from None
        return found

    def _recorded(self, origins: Sequence[Origin]) -> Found:
        """The last of `origins` counts most."""
        recording, refusal, name = Recording(), "", origins[-1].kernel
        for origin in origins:
            for problem, launches in origin.launches.items():
                try:
                    accepted = launches if origin.user == self.user else map(self.trust.accepted, launches)
                    recording.launches[problem] = [dict(each) for each in accepted]
                except Refused as why:
                    refusal = str(why)
        if not recording.launches:
            raise InputError(refusal)
        stored, given = origins[-1].choices, self.choices
        write_recording(path := self.folder / f"{uuid.uuid4().hex}.jsonl", recording)
        plain = recorded_kernels(str(path), Choices())[name]
        names = {each for replays in plain.launches.values() for replay in replays for each in replay.names}
        exclude, include = plain.chosen(given.exclude), plain.chosen(given.include)
        choices = Choices(
            given.expand or stored["expand"],
            tuple(sorted(({*stored["exclude"]} - include | exclude) & names)),
            tuple(sorted(({*stored["include"]} - exclude | include) & names)),
        )
        return Found(reference_to(path, name, choices), recorded_kernels(str(path), choices)[name])
