"""What a log line says about running out of memory or crashing."""

import re
from enum import IntEnum

NEEDLES = (
    *("error", "exception", "memory", "oom", "alloc", "kill", "abort", "fault", "fatal", "fail", "timeout"),
    *("timed out", "exhausted", "traceback", "exitcode", "not found", "no such", "assert", "denied"),
    *("nccl warn", "xid", "fallen off", "is lost", "read-only", "cannot be opened"),
)
"""In lower case. A line with none of these needs no closer look."""

_GPU_OOM = re.compile(
    r"\b(?:cuda|hip|xpu|npu|hpu|mlu|musa|gpu|mps backend)(?: error| failure)?(?: \d+)?:? '?out of memory"
    r"|OutOfMemoryError|Out of memory error on|ResourceExhaustedError|OOM when allocating"
    r"|RESOURCE.EXHAUSTED.{0,200}(?:memory|alloc|\boom\b)"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory|OUT_OF_DEVICE_MEMORY"
    r"|_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED|Failed to CUDA (?:calloc|malloc)"
    r"|Memory_Allocation_Failure|\bEL0004: |PT_DEVMEM Allocation failed"
    r"|HSA_STATUS_ERROR_OUT_OF_RESOURCES.{0,400}Free mem : \d{1,3} MB|No available memory for the cache blocks"
    # On a MIG slice, PyTorch's allocator fails in this way while it writes its out-of-memory message.
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED.{0,100}CUDACachingAllocator"
    r"|(?:Error|Exception): .{0,300}(?:memory (?:is )?not enough|\b(?:cuda|gpu) oom\b)"
    r"|(?:Error|Exception)\b.{0,300}out of (?:device |gpu )?memory|^(?:\[\w+\]:? ?)?out of memory\b",
    re.IGNORECASE,
)
_HOST_OOM = re.compile(
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|(?<![\w'\"])(?:_Array)?MemoryError(?::|\s*$)"
    r"|(?<!: )std::bad_alloc(?!: CUDA)|(?:Error|what\(\)): +std::bad_alloc|Error\b.{0,200}Cannot allocate memory"
    r"|oom[-_]kill event|Out of memory: Kill|OOMKilled|srun: error: .{0,100}Out Of Memory"
    r"|Fail to alloc memory of|out of host memory|ray\.exceptions\.OutOfMemoryError|RayOutOfMemoryError"
    r"|\b[1-9]\d* [Ww]orker.{0,40}killed due to (?:memory pressure|the node running low on memory)"
    r"|[Tt]ask was killed due to the node running low on memory"
    r"|(?:cudaHostAlloc|cudaMallocHost|cudaHostRegister|[Pp]in(?:ned)?[ _]memory).{0,100}(?:out of memory|failed)"
)
_ON_CHIP = re.compile(r"out of resource|shared memory", re.IGNORECASE)
_KILLED = re.compile(
    r"(?:exit ?code|return ?code|exit status)\W{0,6}(?:-9|137)\b|Signal 9 \(SIGKILL\)|signal SIGKILL\s*$"
    r"|killed by signal: Killed|(?:^|\d )Killed(?:\s{2,}|\s*$)|signal 9 \(Killed\)",
    re.IGNORECASE,
)
_WARNING = re.compile(
    r"(?<!NCCL )\bWARN|Warning\b|\bwarning\b|\[W ?\d*\b|(?:^|: )[WI](?:\d{4})? (?!ran\b)|\b(?:INFO|DEBUG)\b"
)
_RECOVERY = re.compile(
    r"not a failure|out.of.memory errors|failed to allocate .{0,60}(?:from device|CUDA_ERROR_OUT)"
    r"|retrying|will retry|recovered|recovering|falling back|fall back|skipping|\bignor(?:ed|ing)\b",
    re.IGNORECASE,
)
_ADVICE = re.compile(
    r"\b(?:if|avoid|prevent|may|might|could|in case|except|catch|caught|no|reduces?|tip|hint)\b|['\"]$", re.IGNORECASE
)
_EXCEPTION = re.compile(r"[a-z]\w{0,40}(?:Error|Exception|Exit|Interrupt|OutOfResources)(?::|\s*$)|\bOSError:")
EXCEPTION_FIRST = re.compile(
    r"\s*(?:\[\w+\]:? ?|\d+: |what\(\): +)*[\w.]{0,100}(?:Error|Exception|Exit|Interrupt|OutOfResources)\b"
)
_RAISED = re.compile(r"(?:Error|Exception): ")
_ERROR_TEXT = re.compile(
    r"\b(?:error|fatal|critical|segmentation fault|aborted|core dumped|not found|no such file|timed out"
    r"|permission denied|read-only file system|assertion|operation timeout|failed to|exception)\b",
    re.IGNORECASE,
)
LAUNCHER_FAILURE = re.compile(r"ChildFailedError|failed \(exitcode: |exits with return code|Pod failed")
_ECHO = re.compile(
    r"Connection (?:closed|reset) by|remote process exited|Broken pipe|SignalException|CalledProcessError"
    r"|closing signal|error_file:|To enable traceback|terminate called|Error Message Summary|Last error:"
    r"|During handling|above exception|Failed to (?:recv|send)|Error waiting on exit barrier",
    re.IGNORECASE,
)
_SOURCE_LINE = re.compile(r"^(?:\[\w+\]: ?)?\s+(?:File \"|raise |except |frame #)")
_HARDWARE = re.compile(
    r"uncorrectable (?:ECC|NVLink)|ECC (?:error|uncorrectable)|ECC_?Uncorrectable|double.bit ECC|\bXid\b.{0,40}\d"
    r"|fallen off the bus|GPU is lost|DUE TO NODE FAILURE|are busy or unavailable|system not yet initialized"
    r"|cudaErrorSystemNotReady",
    re.IGNORECASE,
)
_NETWORK = re.compile(
    r"NET/(?:IB|OFI|EFA)\b.{0,200}(?:completion|error|fail)|IBV_WC_\w+_ERR|ibv_\w+ failed|retry (?:counter )?exceeded",
    re.IGNORECASE,
)
# NCCL warns of these and goes on: a port's event, a device that it passes over, and a plugin that does not start.
_HARMLESS_NETWORK = re.compile(
    r"non-fatal|async event|Unable to (?:open|query)|ibv_(?:open|query)_\w+ failed|initializ|rdma_create|NCCL INFO",
    re.IGNORECASE,
)
OF_COMMUNICATION = re.compile(r"nccl|DistBackendError|DistNetworkError|collective|watchdog|gloo", re.IGNORECASE)
REFUSED_WRITE = re.compile(
    r"Permission denied|Read-only file system|\bE(?:ACCES|ROFS)\b|File \S+ cannot be opened|Invalid cross-device link",
    re.IGNORECASE,
)
_CRASH_SIGNAL = re.compile(r"(?:exitcode|return code)\W{1,5}-(?:4|7|8|11)\b")
"""A launcher's report of a rank that crashed by itself. It explains why the other ranks lost their peer."""
LOST_PEER = re.compile(
    r"Connection (?:closed|reset) by (?:remote )?peer|remote process exited|ncclRemoteError|No route to host",
    re.IGNORECASE,
)
_NCCL_DETAIL = re.compile(r"NCCL WARN.{0,200}(?:fail|error|unable|could not|no space)", re.IGNORECASE)
VAGUE_NCCL_ERROR = re.compile(
    r"unhandled (?:system|cuda) error|nccl(?:System|UnhandledCuda|Internal)Error|internal error"
)
PINS_HOST_MEMORY = re.compile(r"pin_memory|pin memory thread", re.IGNORECASE)
"""CUDA says `out of memory` also when it cannot pin the host's. Only the traceback tells the two apart."""
EXIT_RACE = re.compile("terminate called without an active exception")
"""Python's shutdown ended a C++ thread that still ran. With gloo, PyTorch does this at random after a good run."""
PORT_TAKEN = re.compile(r"address already in use|EADDRINUSE", re.IGNORECASE)


class Sign(IntEnum):
    """In rising order of how well the line explains a failure."""

    NCCL_LAST_ERROR = 0
    """The latest warning that NCCL kept, which PyTorch prints on a line of its own. It may be old and harmless."""
    ECHO = 1
    """Another process's failure, as a peer or the launcher saw it."""
    ERROR_TEXT = 2
    NCCL_DETAIL = 3
    """What NCCL printed about a failure that PyTorch then reports only in general terms."""
    NETWORK = 4
    """The fabric failed. That explains a hang or an error of NCCL's, but not the trainer's own exception."""
    MEMORY_WARNING = 5
    KILLED = 6
    EXCEPTION = 7
    HARDWARE = 8
    HOST_OOM = 9
    GPU_OOM = 10


def classify(line: str, find_oom: bool = True) -> Sign | None:
    if _SOURCE_LINE.match(line):
        return None
    if find_oom and (sign := _memory_sign(line)):
        return sign
    if find_oom and _KILLED.search(line):
        return Sign.KILLED
    match = None if "NCCL INFO" in line else _HARDWARE.search(line)
    if match and (_RAISED.search(line) or not _ADVICE.search(line, 0, match.start())):
        return Sign.HARDWARE
    if _NETWORK.search(line):
        if _HARMLESS_NETWORK.search(line):
            return None
        return Sign.HARDWARE if _RAISED.search(line) else Sign.NETWORK
    if _CRASH_SIGNAL.search(line):
        return Sign.ERROR_TEXT
    if _ECHO.search(line) or LOST_PEER.search(line) or LAUNCHER_FAILURE.search(line):
        return Sign.ECHO
    if _NCCL_DETAIL.search(line):
        return Sign.NCCL_DETAIL
    exception = _EXCEPTION.search(line) or _RAISED.search(line)
    if match := exception or _ERROR_TEXT.search(line):
        if _WARNING.search(line, 0, match.start()):
            return None
        return Sign.EXCEPTION if exception else Sign.ERROR_TEXT
    return None


def _memory_sign(line: str) -> Sign | None:
    host = _HOST_OOM.search(line)
    match = host or _GPU_OOM.search(line)
    if not match or _ON_CHIP.search(line):
        return None
    lead = line[: match.start()]
    # The allocator's own advice follows its message, so only the text before it can soften it.
    is_raised = _RAISED.search(line) and not _WARNING.search(lead)
    if _WARNING.search(lead) or _ADVICE.search(lead) or _RECOVERY.search(lead if is_raised else line):
        return Sign.MEMORY_WARNING
    return Sign.HOST_OOM if host else Sign.GPU_OOM
