"""A finding is one sign of trouble in a log. Here are the shapes of the lines that make one."""

import re
from dataclasses import dataclass

from harness.diagnosis.signatures import Role, Signature, advice_for, match
from harness.results.outcomes import Cause
from harness.util.text import first_line, hide_credentials, printable

MAX_ERROR_LENGTH = 500
_KEPT_AROUND_A_CUT = 120
# A job's log states its cause on a line that starts so.
STATEMENT_KEYWORD = "harness: cause ["
_STATEMENT = re.compile(rf"{re.escape(STATEMENT_KEYWORD)}([a-z-]+)](?: rank (\d+))?: (.*)")

_QUOTED = re.compile(r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_CLOSING_BRACKET = {"(": ")", "[": "]", "{": "}"}
ASSERTION = re.compile(r"(?:AssertionError: )?assert ")

# Open MPI draws this above and below each of its messages.
BOX_EDGE = "-" * 74
# A line that starts an error holds one of these, or a signature's text.
KEYWORDS = (
    "Error",
    "Exception",
    "Traceback",
    "Interrupt",
    "___",
    BOX_EDGE,
    "what():",
    "E  ",
    "terminate called",
    ": F ",
)
GPU_CATEGORIES = ("cuda-driver", "cudnn", "nccl", "out-of-memory")

EXCEPTION = re.compile(
    r"(?:[A-Za-z_][\w.]*\.)?(?P<type>(?:[A-Z_]\w*)?(?:Error|Exception)|KeyboardInterrupt)"
    r"(?: \(see above for traceback\)|\(\w+(?:Error|Exception)\))?(?:(?P<colon>:)(?P<message>.*))?"
)
# After a traceback's frames, any name is an exception's.
ANY_EXCEPTION = re.compile(
    r"(?:[A-Za-z_][\w.<>]*\.)?(?P<type>[A-Z_a-z]\w*)(?:(?P<colon>:)(?P<message>(?: .*)?))?"
)
FRAME = re.compile(r'\s*File "(?P<file>[^"]*)", line \d+|(?P<short>\S+\.py):\d+: in ')
# The real message is further down.
WRAPPER = re.compile(
    r"Graph execution error|in (?:user|converted) code:|Exception encountered when calling"
    r"|root error\(s\) found|^\s*Traceback \(most recent|^\s*$"
)
# What stands between a wrapper and the real message.
FILLER = re.compile(
    r"Detected at node|Node: '|\[\[|<stack traces unavailable>|[\^~]+$|\S+\.py:\d+ \S+ *\*{0,2}$"
    r"|Errors may have originated|Original stack trace|Caused by op|\.\.\.$|\[elided"
)
SOURCE_CODE = re.compile(
    r">\s|\s*(?:raise |assert |with |except\b|self\.assert|print\(|\+ )|.*  raise \w+\("
    # nccl-tests prints its totals as comments.
    r"|\s*# (?!Out of bounds values|Avg bus bandwidth)"
)

_LOG_RECORD = re.compile(
    r"\[?(?:\d{4}-\d\d-\d\d [\d:. ]+?: )?(?P<level>[IWEF]) \S+:\d+\] "
    r"|(?P<glog>[IWEF])\d{4} [\d:.]+ +(?:\d+ )?\S+:\d+\] "
)
# A warning or a note, in any logger's format.
_MILD = re.compile(
    r"\s*(?:\[?W\]?[: ]|[Ww]arning:|\S+:\d+: \w*Warning: )"
    r"|(?:(?!ERROR|[Ee]rror).){0,80}?(?<!NCCL )(?<![=_])\b(?:WARN(?:ING)?|INFO|DEBUG)\b[]:| ]"
)
_OTHER_RECORD = re.compile(r"\[?\d{4}-\d\d-\d\d|\[?ERROR\b|\S+:\d+:\d+ \[\d+\] |srun: |slurmstepd")
# PyTorch and MPICH name the rank within its message.
_OWN_RANK = re.compile(
    r"\[(?:PG [^\]]* )?Rank (\d{1,6})\]|\(rank (\d{1,6}) in comm 0\)"
    r"|MPI_Abort\(MPI_COMM_WORLD, -?\d+\) - process (\d{1,6})"
)
_ABSENT_RANK = re.compile(
    r"Ranks? (\d{1,6})[\d, ]* failed to pass monitoredBarrier|\[missing ranks: (\d{1,6})"
)
# A failed assertion may quote any message.
_QUOTES_ITS_OPERANDS = re.compile(
    r"""(?:AssertionError: )?(?:assert |Regex pattern |["'].*["'] (?:!=|not found in|does not))"""
)

# For findings that no signature in the table fits.
_UNKNOWN_EXCEPTION = Signature(name="exception", role="exception", category="user-code")
_CUT = Signature(
    name="cut",
    role="follow-on",
    category="user-code",
    advice="The exception itself is missing. Find the rest of the log, or run it again.",
)
_REFUSAL = Signature(name="refusal", role="warning", category="launcher")
_UNKNOWN_FATAL = Signature(name="fatal", category="crash", fatal=True)


@dataclass
class Finding:
    """Made from its first line. Later lines may complete it, and `Scanner.finish` excuse it."""

    rank: int | None
    text: str
    signature: Signature
    role: Role
    # The rank that it points at, where that is not the one that printed it.
    blames: int | None = None
    # Its process went on to succeed, or training went on.
    excused: bool = False
    # It was excused on weak evidence, so it counts if the job fails with no other cause.
    suspect: bool = False
    # It is an exception, and not a line that was only printed.
    raised: bool = False
    # A summary repeats it, so it is no sign that a second rank had it.
    is_repeat: bool = False

    @property
    def is_clue(self) -> bool:
        """Say whether it is too weak to be the root, but may explain another finding."""
        return self.role == "hint" or (self.role == "warning" and bool(self.signature.explains))

    @property
    def is_interruption(self) -> bool:
        return self.signature.name == "interrupted"

    def restate(self, other: "Finding") -> None:
        """Change what it says, and keep its place in the log."""
        self.text = other.text
        self.signature = other.signature
        self.role = other.role
        self.blames = other.blames

    def as_cause(self, rank: int | None, category: str | None = None) -> Cause:
        signature = self.signature
        category = category or signature.category
        text = hide_credentials(printable(with_closed_brackets(self.text)))
        return Cause(
            category,
            rank,
            _abridged(text, signature),
            signature.advice or advice_for(category),
            follow_on=self.role == "follow-on",
            deterministic=signature.deterministic,
            transient=signature.transient,
        )


def _abridged(text: str, signature: Signature) -> str:
    """Cut a long line, such as one that quotes a command, but not the words that tell its cause."""
    start = min((text.index(known) for known in signature.text if known in text), default=0)
    if len(text) > MAX_ERROR_LENGTH and start > MAX_ERROR_LENGTH - _KEPT_AROUND_A_CUT:
        text = f"{text[:_KEPT_AROUND_A_CUT]} ... {text[start - _KEPT_AROUND_A_CUT :]}"
    return first_line(text, MAX_ERROR_LENGTH)


def stated(cause: Cause) -> str:
    """Word the line with which a job's log states its cause."""
    rank = "" if cause.rank is None else f" rank {cause.rank}"
    return f"{STATEMENT_KEYWORD}{cause.category}]{rank}: {cause.error}"


def read_statement(line: str) -> Cause | None:
    found = _STATEMENT.match(line)
    if not found:
        return None
    category = found[1]
    rank = int(found[2]) if found[2] else None
    return Cause(category, rank, found[3], advice_for(category))


def with_closed_brackets(text: str) -> str:
    """Close an assertion whose end is lost, as it is in pytest's summary."""
    return text + missing_brackets(text) if ASSERTION.match(text) else text


def missing_brackets(text: str) -> str:
    """Return the brackets that would close those which the text leaves open."""
    closing: list[str] = []
    unquoted = _QUOTED.sub("", text[:MAX_ERROR_LENGTH])
    for bracket in re.findall(r"[][(){}]", unquoted):
        if bracket in _CLOSING_BRACKET:
            closing.append(_CLOSING_BRACKET[bracket])
        elif closing:
            closing.pop()
    return "".join(reversed(closing))


def is_log_record(line: str) -> bool:
    return bool(_LOG_RECORD.search(line) or _MILD.match(line) or _OTHER_RECORD.match(line))


def quotes_its_operands(text: str) -> bool:
    return bool(_QUOTES_ITS_OPERANDS.match(text))


def rank_named_in(text: str) -> int | None:
    found = _OWN_RANK.search(text)
    return int(found[1] or found[2] or found[3]) if found else None


def exception_finding(rank: int | None, text: str, context: str) -> Finding:
    signature = None if quotes_its_operands(text) else match(text, context)
    if (
        signature is None
        or signature.role in ("harmless", "success")
        or signature.name == "complaint"
    ):
        signature = _UNKNOWN_EXCEPTION
    # What may be harmless in a log is not once it has been raised.
    role = "cause" if signature.role == "hint" else signature.role
    return Finding(rank, text, signature, role, _absent_rank(text), raised=True)


def native_finding(rank: int | None, text: str) -> Finding:
    """Make a finding from the line with which native code ended its process."""
    finding = exception_finding(rank, text, "")
    if finding.role == "exception":
        finding.signature = _UNKNOWN_FATAL
        finding.role = "cause"
    return finding


def refusal_finding(rank: int | None, text: str) -> Finding:
    return Finding(rank, text, _REFUSAL, "warning")


def cut_traceback(rank: int | None, file: str) -> Finding:
    return Finding(rank, f"The log ends in the middle of a traceback, in {file}", _CUT, "follow-on")


def line_finding(rank: int | None, line: str) -> Finding | None:
    """Make a finding from a line that was printed, and not raised, if a signature knows it."""
    level = None
    text = line.strip()
    if record := _LOG_RECORD.search(line):
        level = record["level"] or record["glog"]
        text = line[record.end() :].strip()
    if level == "F":
        return native_finding(rank, text)
    signature = match(line)
    if signature is None or signature.role == "harmless":
        return None
    role = signature.role
    if level in ("I", "W") or _MILD.match(line):
        # A launcher may report as a mere warning that it is stopping the job.
        is_stop = signature.fatal and signature.bystander
        if role in ("symptom", "follow-on", "success") and not is_stop:
            return None
        if role in ("cause", "timeout"):
            role = "hint"
    return Finding(rank, text, signature, role, _absent_rank(text))


def _absent_rank(text: str) -> int | None:
    found = _ABSENT_RANK.search(text)
    return int(found[1] or found[2]) if found else None
