"""The limits and defaults that buyers and sellers share."""

KIB = 1024
MIB = 1024 * KIB
DAY_S = 86_400

MAX_EVENT_BYTES = 64 * KIB
MAX_INLINE_BYTES = 16 * KIB
MAX_BODY_BYTES = 1024 * MIB
MAX_IMAGE_BYTES = 10 * MIB
MAX_DOCUMENT_BYTES = 32 * MIB  # a task or a report, which is parsed in memory
MAX_OUTPUT_BYTES = 256 * MIB  # standard output, and again the files that come back
MAX_BUNDLED_BYTES = 256 * MIB  # the programs and inputs in a bundle that are over a document's size
MAX_STDERR_BYTES = 64 * KIB
MAX_TEXT_CHARS = 4 * MIB  # a task, a prompt, one message
MAX_FILES = 100_000
MAX_PATH_BYTES = 4096
MAX_FILE_TIME_US = 2**33 * 10**6  # in the year 2242, and still exact as a JSON number
MAX_BATCH_ITEMS = 10_000
MAX_MEMORY_BYTES = 4096 * MIB

MAX_MSAT = 10**15
MAX_FUEL = 10**17
MAX_TIMEOUT_S = 7 * DAY_S
MAX_DEPTH = 16
MAX_CHILDREN = 1000
MAX_TREE_JOBS = 20_000
MAX_STEPS = 1000
MAX_MEMBERS = 500
MAX_SETUP_S = 900  # how long a seller may stop a job's clock for one-time work

CLOCK_SKEW_S = 300
RECEIPT_LIFE_S = 30 * DAY_S

STEP_FUEL = 500  # an agent's step, or an `llm` job, before its tokens

CACHE_BYTES = 4096 * MIB
DEFAULT_BUDGET_MSAT = 1_000_000
DEFAULT_TIMEOUT_S = 600
DEFAULT_STEPS = 25
DEFAULT_MEMORY_BYTES = 1024 * MIB
