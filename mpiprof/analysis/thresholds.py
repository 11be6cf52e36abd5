"""Every threshold of the analysis, each with its reason."""

SECOND_NS = 10**9

# Hangs.
LEAST_HANG_NS = 10 * SECOND_NS  # Shorter pauses are usual, even where the calls prove a deadlock only just begun.
HANG_IN_USUAL_PAUSES = 10  # A job whose steps take a minute has not hung after one.
IDLE_HANG_NS = 60 * SECOND_NS  # for a job with no pace to go by yet, whose ranks are idle
COMPUTING_HANG_NS = 600 * SECOND_NS  # and for one that may be compiling or validating
WAIT_WORTH_TELLING_NS = SECOND_NS  # Status is refreshed each second.
STUCK_AFTER_FAILURE_NS = 3 * SECOND_NS  # in one call, once a rank has failed
IDLE_AFTER_FAILURE_NS = 30 * SECOND_NS  # the same for file calls, and for a failed rank that hangs on its way out
# A job that is stopped in mid-step leaves ranks in a call that would have ended in a moment.
LEFT_WAITING_NS, LEFT_WAITING_IN_STEPS = 200_000_000, 3

# Reading a rank's time.
SPIN_GAP_NS = 20_000  # Polls this close leave no room for work between them.
NAP_GAP_NS = 2_000_000  # Nor do these, if they go on until one succeeds.
COARSE_CLOCK_NS = 200_000  # Past this error, durations tell more than time stamps.
STILL_WARMING, MOST_WARM_UP_STEPS = 1.5, 10  # times the usual step; caches and autotuners settle within a few
OWN_TIME_THAT_MATTERS = 0.01  # of a step
DISTORTING = 0.1  # A tracer that changes step time by this share shows another job.

# The verdict.
MOST_RANKS_READ = 1024  # Each takes some 30 ms. Of a larger run, only the summaries and a few ranks are read.
PEERS_READ = 3  # for a straggler's cause: the fewest whose median survives an odd one
ENOUGH_PERIODS = 5  # to tell a habit from an accident
CHANCE = 0.01  # of accusing a healthy job
CLEAR_COVERAGE = 0.9
REPLAY_FIT = 0.03  # A replay that misses the measured time by more prices nothing.
MAY_BE_HIDDEN = 0.1  # of a stretch of work, behind an exchange: savings are meant to be good to a tenth
LEAST_DELAY = 0.065  # of a step: equal processors differ by a few percent
LEAST_SAVING = 0.05  # of the loop: less is lost in the difference between two equal runs
PLAIN_DELAY = 0.2  # of a step: this needs no statistics
STALL_NS, LASTING_NS = 500_000_000, 60 * SECOND_NS  # a delay that needs no repeat; a spell that is no passing load
JITTER_NS, TIME_SLICE_NS = 100_000, 6_000_000  # what a scheduler does to any step, and to an unlucky one
START_UP_NS = 200_000_000  # how far apart ranks can be after loading their libraries
SPIKE_SIGMAS = 6  # Step times have long tails.
UNEVEN_STEPS_SHARE = 0.08  # that sharing would save; a shared machine's noise comes to less
UNEVEN_STAGES_SHARE = 0.1  # No two stages are alike, and moving a layer gains only a part of the difference.
FORWARD_SHARE = 0.15  # of its own time, that a stage works on what it has received; a forward pass is about a third
SLOW_TRANSFER_TIMES = 1.5  # Equal transfers differ by less.
STEADY_WAIT_SHARE = 0.1  # With this much waiting for one rank, the verdict is never "clear".
CONTENDED = 0.1  # of the time spent in the queue for a core
MOST = 0.5  # A cause or a place has to hold this much of a delay.
IO_BYTES_A_SECOND = 5e6  # of delay; logging stays far below it

LINE_SIGMAS = 2  # as if samples fell at random; they fall evenly, so chance does far less
SAMPLES_FOR_SHARES = 100  # on one rank, as ranks are sampled together: a share is then good to about 5 points

# Following a running job.
INTERVAL_NS, INTERVAL_STEPS = 3 * SECOND_NS, 3  # Two of these fit within the 15 s or 10 steps that a finding may take.
RECENT_NS, RECENT_STEPS = (
    20 * SECOND_NS,
    25,
)  # A change that has lasted two intervals is then a third of what is judged.
ROUTINE_NS = 600 * SECOND_NS  # between verdicts on a job in which nothing seems to change
RECURRENCES = 3  # of a delay that comes now and then
MOST_RANKS_READ_LIVE, MOST_CHUNKS_READ_LIVE = 16, 64  # so that a verdict takes a few seconds at most
VERDICTS_SHARE, VERDICTS_BURST_NS = 0.02, 30 * SECOND_NS  # of one core of one host
WINDOWS_SHARE, WINDOW_STEPS = 0.001, 3  # of the run, for the windows after the first

# Other findings. A share is of the measured time.
STALL_SHARE = 0.1  # of the loop, for stalls or a slowdown; less is the usual price of checkpoints
PLAIN_SLOWDOWN = 1.5  # times the earlier steps; whatever else a machine does can slow a short run by less
INPUT_BOUND_SHARE = 0.2  # Below this, prefetching gains less than most other changes.
TRANSFER_BOUND_SHARE = 0.3  # A well-tuned job hides all but a tenth or two of its transfers.
UNEVEN_WORK_SHARE = 0.15  # about twice what equal cores differ by
QUEUEING_SHARE = 0.25  # of the time in the queue for a core; a rank's own threads cause less
LEAST_SAMPLED_NS = 500_000_000  # five samples
GPU_IDLE_SHARE = 0.5  # more idle than busy
LAUNCH_NS = 1_000_000  # from one kernel to the next, through a framework under a tracer, at most
KERNELS_TO_TRUST = 10  # A few copies or probes at start-up say nothing of the loop.
MANY_RETRIES = 100  # Sound memory and links correct a few errors too.
LOW_MEMORY_SHARE = 0.05  # The kernel starts to evict what the job reads.
LEAK_BYTES, LEAK_SHARE = 100e6, 0.1  # Allocators' pools grow by less.
FRAMEWORK_LOADING_NS = 60 * SECOND_NS  # Memory rises steadily for about this long while a framework loads.
SLOW_FIRST_STEP_TIMES, SLOW_FIRST_STEP_NS, SLOW_FIRST_STEP_SHARE = 5, 500_000_000, 0.1  # Cold caches cost less.
TINY_ALLREDUCE_BYTES = 16_384  # Up to here latency, not bandwidth, sets the time.
# Each pair is enough: a number of them, and a share of the time.
TINY_ALLREDUCES_IN_A_STEP = ((10, 0.05), (50, 0.01))
TINY_ALLREDUCES_IN_A_RUN = ((1000, 0.05),)
