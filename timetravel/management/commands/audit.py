"""The `audit` command."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from django.core.management.base import CommandParser
from tqdm import tqdm

from timetravel.audit import signatures, verification
from timetravel.audit.bundles.actions import import_bundle, make_bundle
from timetravel.audit.bundles.reader import is_bundle, open_bundle, verify_bundle
from timetravel.audit.events import SHELL
from timetravel.audit.export import FORMATS, Export
from timetravel.audit.external_changes import notice_outside
from timetravel.audit.seals.actions import acknowledge, check_explanation, find_problems, seal
from timetravel.audit.seals.verification import SealReport, check_everything, describe_problems
from timetravel.audit.trail import entries_for
from timetravel.errors import Invalid
from timetravel.formats.english import counted
from timetravel.management import base
from timetravel.management.arguments import only_thread
from timetravel.models import Thread

_KEY = {
    "action": "append",
    "default": [],
    "help": "a public key to trust, as `audit key` prints it",
}
_REVEAL = {"metavar": "REASON", "help": "mask nothing, and record why"}


class Command(base.Command):
    help = "Verify, export and seal the audit trail, and make or import evidence bundles."

    def add_arguments(self, parser: CommandParser) -> None:
        verb = base.add_verbs(parser)
        add = verb("verify", "check the database, or an exported trail or a bundle")
        add("file", metavar="FILE", nargs="?", type=Path, help="needs no archive")
        add("--head", action="append", default=[], type=Path, help="a saved head, or a folder")
        add("--key", **_KEY)
        add("--chain-only", action="store_true", help="do not check the seals")
        add("--skip-stores", action="store_true", help="do not read the sources' own stores")
        add("--strict", action="store_true", help="also fail on checkpoints deleted at a source")

        add = verb("acknowledge", "record why sealed rows changed, so that verify passes again")
        add("findings", metavar="ID", nargs="*", help="as verify prints it, in brackets")
        add("--all", action="store_true", help="all that verify finds now")
        add("--strict", action="store_true", help="with --all, deletions at a source too")
        add("--reason", required=True)

        add = verb("export", "write the trail as signed JSON Lines, or as CSV")
        add("file", metavar="FILE", type=Path)
        add("--format", choices=FORMATS, help="default: csv for a .csv file, or else jsonl")
        add("--person", help="the name of a person or a token")
        add("--thread-id")
        add("--event", help="an action, such as review.decided")
        add("--since", help="as in 2026-03-01 or 2026-03-01T14:30")
        add("--until", help="inclusive")
        add("--reveal", **_REVEAL)

        add = verb("head", "print a signed head, to keep somewhere else")
        add("folder", metavar="FOLDER", nargs="?", type=Path, help="save it there instead")
        verb("key", "print the public key that heads, exports and bundles are signed with")
        verb("seal", "seal new checkpoints and record outside actions now, as `serve` does")

        add = verb("bundle", "write one thread's evidence as a ZIP file")
        add("thread_id", metavar="THREAD_ID")
        add("file", metavar="FILE", type=Path)
        add("--source", metavar="NAME", help="where several sources have that ID")
        add("--reveal", **_REVEAL)

        add = verb("import", "verify a bundle, and add it as a source that never runs live")
        add("file", metavar="FILE", type=Path)
        add("--name", default="", help="of the new source")
        add("--key", **_KEY)

    def needs_archive(self, options: dict[str, Any]) -> bool:
        return options["verb"] != "key" and not (options["verb"] == "verify" and options["file"])

    def check_input(self, options: dict[str, Any]) -> None:
        options["key"] = list(map(signatures.read_key, options.get("key", ())))
        if options["verb"] == "export":
            _trail_filter(options).require_valid()
        if options["verb"] == "acknowledge":
            check_explanation(options["reason"])
            if options["all"] == bool(options["findings"]):
                raise Invalid("Give either the IDs that `audit verify` prints, or --all.")
        if options.get("strict") and (options.get("file") or options.get("chain_only")):
            raise Invalid("--strict is about the seals, so it takes no FILE or --chain-only.")
        if options["verb"] == "import" and not options["file"].exists():
            raise Invalid(f"{options['file']} does not exist.")

    def run(self, **options: Any) -> None:
        getattr(self, f"_{options['verb']}")(**options)

    def _verify(self, file: Path | None, head: list[Path], key: list[str], **options: Any) -> None:
        if file is None:
            heads = verification.own_heads(head, key)
            trail = verification.examine(verification.export_lines(), heads)
            self.say(*verification.trail_sentences(trail))
            if not options["chain_only"]:
                self._verify_seals(stores=not options["skip_stores"], strict=options["strict"])
            return
        heads = [found for path in head for found in signatures.read_heads(path, key)]
        if is_bundle(file):
            with open_bundle(file, str(file)) as bundle:
                self.say(*verify_bundle(bundle, heads, key))
        else:
            trail = verification.examine(verification.read_lines(file), heads, key)
            self.say(*verification.trail_sentences(trail, key_given=bool(key)))

    def _verify_seals(self, *, stores: bool, strict: bool) -> None:
        report = _check_seals(stores=stores)
        findings = describe_problems(report.failing(strict=strict))
        self.say(report.summary, *report.unchecked, *findings)
        if findings:
            self.say("Once a change is explained: timetravel audit acknowledge ID --reason TEXT")
            broken = counted(len(findings), "change")
            raise Invalid(f"The seals show {broken}. The first: {base.shown(findings[0])}")

    def _acknowledge(self, findings: list[str], reason: str, strict: bool, **options: Any) -> None:
        # A broken chain cannot be acknowledged.
        verification.examine(verification.export_lines(), verification.own_heads())
        if findings:
            found = find_problems(findings)
        else:
            found = _check_seals(stores=True).failing(strict=strict)
        acknowledge(actor=SHELL, findings=found, reason=reason)
        self.say(*describe_problems(found), f"Acknowledged {counted(len(found), 'change')}.")

    def _export(self, file: Path, reveal: str | None, **options: Any) -> None:
        form = options["format"] or ("csv" if file.suffix.lower() == ".csv" else "jsonl")
        selection = _trail_filter(options, entries_for(SHELL)).selection()
        with _writing(file) as output:
            export = Export(actor=SHELL, selection=selection, form=form, reveal=reveal)
            output.writelines(export)
        self.say(f"Wrote {export.count:,} entries to {file}.")

    def _head(self, folder: Path | None, **options: Any) -> None:
        if folder:
            self.say(str(signatures.save_head(folder)))
        else:
            self.say(signatures.dump_line(signatures.signed_head()).decode().strip())

    def _key(self, **options: Any) -> None:
        self.say(signatures.public_key())

    def _seal(self, **options: Any) -> None:
        outside, sealed = counted(notice_outside(), "outside action"), seal()
        rows = f"{counted(sealed.checkpoints, 'checkpoint')} and {counted(sealed.writes, 'write')}"
        self.say(f"Sealed {rows}, and recorded {outside}.")

    def _bundle(self, thread_id: str, file: Path, reveal: str | None, **options: Any) -> None:
        thread = only_thread(Thread.objects.all(), thread_id, options["source"])
        with _writing(file) as output:
            manifest = make_bundle(actor=SHELL, thread=thread, file=output, reveal=reveal)
        findings = [finding["text"] for finding in manifest["findings"]]
        self.say(f"Wrote {file}.", manifest["seal_check"], *manifest["unchecked"], *findings)

    def _import(self, file: Path, name: str, key: list[str], **options: Any) -> None:
        thread, sentences = import_bundle(
            actor=SHELL, file=file, filename=str(file), name=name, keys=key
        )
        self.say(*sentences, f"Imported as the source {thread.source.name!r}.")


def _trail_filter(*arguments: Any) -> Any:
    from timetravel.audit.filters import TrailFilter  # imports DRF, which other verbs do not need

    return TrailFilter(*arguments)


def _check_seals(*, stores: bool) -> SealReport:
    # With `disable=None` there is no bar without a terminal, as under cron.
    with tqdm(unit=" threads", delay=2, leave=False, disable=None) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update()

        return check_everything(stores=stores, progress=advance)


@contextmanager
def _writing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that appears only once it is whole. A pipe or a link is written directly."""
    direct = path.is_symlink() or (path.exists() and not path.is_file())
    draft = path if direct else path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        if not direct:
            draft.touch(mode=0o600)
        with draft.open("wb") as file:
            yield file
        if not direct:
            draft.replace(path)
    except OSError as error:
        raise Invalid(f"{path} cannot be written: {error.strerror}.") from None
    finally:
        if not direct and draft.exists():
            draft.unlink()
