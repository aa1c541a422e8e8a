; The part of the CPU backend that is the same for every program: a thread pool, and an interpreter of
; the step tables that steps.py writes. pool.py fills in the constants.

declare i32 @sched_yield()
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @pthread_self()
declare i32 @usleep(i32)
declare i32 @clock_gettime(i32, ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare ptr @PyLong_FromVoidPtr(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare void @Py_DecRef(ptr)

; Each group of fields has cache lines of its own.
%Pool = type {
  i64, [15 x i64],       ; 0: the number of the latest launch, which workers watch
  i64, [15 x i64],       ; 2: tasks not yet finished
  i64, ptr, ptr, i64,    ; 4: whether a launch is running; 5: its calls; 6: its frames; 7: sleeping workers
  [12 x i64],
  [16 x i64],            ; 9: mutex
  [16 x i64],            ; 10: condition variable
  [0 x [16 x i64]]       ; 11: each thread's queue: the next task in the low half, the end in the high half
}
; A function, where its frame starts, its units of work, and the range of tasks that they are dealt into.
%Call = type { ptr, i64, i64, i64, i64 }
; The pool, the number of threads, the frames and the cancel flag. The first frame is that flag too.
%Run = type { ptr, i64, ptr, ptr }

; The main thread, when it is time for it to run Python's signal handlers; or else 0.
@due = internal global i64 0

define ptr @ofx_tick(i64 %main_thread) #0 {
entry:
  br label %tick
tick:
  call i32 @usleep(i32 $tick_microseconds)
  store atomic i64 %main_thread, ptr @due monotonic, align 8
  br label %tick
}

; Cancels a run, and moves Python's pending exception into the three words after the flag.
define internal void @fail(ptr %cancel) #0 {
  %type = getelementptr ptr, ptr %cancel, i64 1
  %value = getelementptr ptr, ptr %cancel, i64 2
  %traceback = getelementptr ptr, ptr %cancel, i64 3
  call void @PyErr_Fetch(ptr %type, ptr %value, ptr %traceback)
  store volatile i8 1, ptr %cancel
  ret void
}

; Whether the run is cancelled. A signal handler that raises, as Ctrl-C's does, cancels the main thread's.
define i1 @ofx_poll(ptr %cancel) #0 {
entry:
  %flag = load volatile i8, ptr %cancel
  %cancelled = icmp ne i8 %flag, 0
  %thread = load atomic i64, ptr @due monotonic, align 8
  %is_early = icmp eq i64 %thread, 0
  %is_settled = or i1 %cancelled, %is_early
  br i1 %is_settled, label %answer, label %identify
identify:
  %self = call i64 @pthread_self()
  %is_main = icmp eq i64 %self, %thread
  br i1 %is_main, label %handle, label %answer
answer:
  ret i1 %cancelled
handle:
  store atomic i64 0, ptr @due monotonic, align 8
  %state = call i32 @PyGILState_Ensure()
  %status = call i32 @PyErr_CheckSignals()
  %raised = icmp ne i32 %status, 0
  br i1 %raised, label %fail, label %release
fail:
  call void @fail(ptr %cancel)
  br label %release
release:
  call void @PyGILState_Release(i32 %state)
  ret i1 %raised
}

; The frame is the cancel flag, a Python function, and the words whose address that function takes. A ctypes
; callback would not do: it swallows a KeyboardInterrupt that comes before its first line.
define void @ofx_python(ptr %frame, i64 %begin, i64 %end) #0 {
entry:
  %fields = load { ptr, ptr }, ptr %frame
  %cancel = extractvalue { ptr, ptr } %fields, 0
  %function = extractvalue { ptr, ptr } %fields, 1
  %words = getelementptr ptr, ptr %frame, i64 2
  %state = call i32 @PyGILState_Ensure()
  %address = call ptr @PyLong_FromVoidPtr(ptr %words)
  %result = call ptr @PyObject_CallOneArg(ptr %function, ptr %address)
  %raised = icmp eq ptr %result, null
  br i1 %raised, label %fail, label %release
fail:
  call void @fail(ptr %cancel)
  br label %release
release:
  call void @Py_DecRef(ptr %result)
  call void @Py_DecRef(ptr %address)
  call void @PyGILState_Release(i32 %state)
  ret void
}

; The frame is a log, as timing.py lays it out, and the site that has just run: or -1, if one is about to.
define void @ofx_stamp(ptr %frame, i64 %begin, i64 %end) #0 {
entry:
  %clock = alloca [2 x i64]
  call i32 @clock_gettime(i32 $clock, ptr %clock)
  %time = load [2 x i64], ptr %clock
  %seconds = extractvalue [2 x i64] %time, 0
  %fraction = extractvalue [2 x i64] %time, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  %fields = load { ptr, i64 }, ptr %frame
  %log = extractvalue { ptr, i64 } %fields, 0
  %site = extractvalue { ptr, i64 } %fields, 1
  %start = load i64, ptr %log
  store i64 %now, ptr %log
  %starts = icmp slt i64 %site, 0
  br i1 %starts, label %return, label %sum
sum:
  %taken = sub i64 %now, %start
  %row = add i64 %site, $first_site_row
  %launches = getelementptr [2 x i64], ptr %log, i64 %row, i64 0
  %total = getelementptr [2 x i64], ptr %log, i64 %row, i64 1
  %counter = getelementptr i64, ptr %log, i64 1
  %fewer = atomicrmw add ptr %launches, i64 1 monotonic
  %less = atomicrmw add ptr %total, i64 %taken monotonic
  %number = atomicrmw add ptr %counter, i64 1 monotonic
  %has_room = icmp ult i64 %number, $most_spans
  br i1 %has_room, label %note, label %return
note:
  %place = add i64 %number, 1
  %span.site = getelementptr [2 x i64], ptr %log, i64 %place, i64 0
  %span.time = getelementptr [2 x i64], ptr %log, i64 %place, i64 1
  store i64 %site, ptr %span.site
  store i64 %taken, ptr %span.time
  br label %return
return:
  ret void
}

define internal void @run_task(ptr %calls, ptr %frames, i64 %task) #0 {
entry:
  %cancel = load ptr, ptr %frames
  %cancelled = call i1 @ofx_poll(ptr %cancel)
  br i1 %cancelled, label %skip, label %search
skip:
  ret void
search:
  %call = phi ptr [%calls, %entry], [%next, %search]
  %next = getelementptr %Call, ptr %call, i64 1
  %record = load %Call, ptr %call
  %stop = extractvalue %Call %record, 4
  %found = icmp ult i64 %task, %stop
  br i1 %found, label %run, label %search
run:
  %function = extractvalue %Call %record, 0
  %place = extractvalue %Call %record, 1
  %units = extractvalue %Call %record, 2
  %start = extractvalue %Call %record, 3
  %frame = getelementptr i64, ptr %frames, i64 %place
  %tasks = sub i64 %stop, %start
  %number = sub i64 %task, %start
  %low = mul i64 %number, %units
  %high = add i64 %low, %units
  %begin = udiv i64 %low, %tasks
  %end = udiv i64 %high, %tasks
  call void %function(ptr %frame, i64 %begin, i64 %end)
  ret void
}

; Empties this thread's queue, then the others'. A launch never waits for a thread that has taken no task, and
; cannot end while one that has is in here; so the launch's description is read only after taking a task.
define internal void @drain(ptr %pool, i64 %threads, i64 %self) #0 {
entry:
  %calls.field = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %frames.field = getelementptr %Pool, ptr %pool, i64 0, i32 6
  br label %look
look:
  %visited = phi i64 [0, %entry], [%visited, %run], [%visited.next, %move]
  %done = phi i64 [0, %entry], [%done.next, %run], [%done, %move]
  %turn = add i64 %self, %visited
  %owner = urem i64 %turn, %threads
  %queue = getelementptr %Pool, ptr %pool, i64 0, i32 11, i64 %owner
  %seen = load atomic i64, ptr %queue monotonic, align 8
  %seen.task = and i64 %seen, 4294967295
  %seen.end = lshr i64 %seen, 32
  %promising = icmp ult i64 %seen.task, %seen.end
  br i1 %promising, label %take, label %move
take:
  %taken = atomicrmw add ptr %queue, i64 1 acquire
  %task = and i64 %taken, 4294967295
  %end = lshr i64 %taken, 32
  %got = icmp ult i64 %task, %end
  br i1 %got, label %run, label %move
run:
  %calls = load ptr, ptr %calls.field
  %frames = load ptr, ptr %frames.field
  call void @run_task(ptr %calls, ptr %frames, i64 %task)
  %done.next = add i64 %done, 1
  br label %look
move:
  %visited.next = add i64 %visited, 1
  %more = icmp ult i64 %visited.next, %threads
  br i1 %more, label %look, label %report
report:
  %unfinished = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %before = atomicrmw sub ptr %unfinished, i64 %done release
  ret void
}

; Watches a word for a moment. Returns whether it came to equal `value`, or with `equal` false, to differ.
define internal i1 @spin(ptr %word, i64 %value, i1 %equal, i64 %looks) #0 {
entry:
  br label %look
look:
  %count = phi i64 [0, %entry], [%next, %again]
  %now = load atomic i64, ptr %word acquire, align 8
  %same = icmp eq i64 %now, %value
  %happened = icmp eq i1 %same, %equal
  br i1 %happened, label %yes, label %again
again:
  %next = add i64 %count, 1
  %more = icmp ult i64 %next, %looks
  br i1 %more, label %look, label %no
yes:
  ret i1 true
no:
  call i32 @sched_yield()
  ret i1 false
}

define ptr @ofx_work(ptr %identity) #0 {
entry:
  %fields = load { ptr, i64, i64 }, ptr %identity
  %pool = extractvalue { ptr, i64, i64 } %fields, 0
  %threads = extractvalue { ptr, i64, i64 } %fields, 1
  %self = extractvalue { ptr, i64, i64 } %fields, 2
  %sleepers = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 10
  br label %work
work:
  %launch = load atomic i64, ptr %pool acquire, align 8
  call void @drain(ptr %pool, i64 %threads, i64 %self)
  br label %watch
watch:
  %round = phi i64 [0, %work], [%round.next, %wait]
  %changed = call i1 @spin(ptr %pool, i64 %launch, i1 false, i64 $worker_looks)
  br i1 %changed, label %work, label %wait
wait:
  %round.next = add i64 %round, 1
  %patient = icmp ult i64 %round.next, $worker_rounds
  br i1 %patient, label %watch, label %lie_down
lie_down:
  call i32 @pthread_mutex_lock(ptr %mutex)
  %fewer = atomicrmw add ptr %sleepers, i64 1 seq_cst
  %latest = load atomic i64, ptr %pool seq_cst, align 8
  %idle = icmp eq i64 %latest, %launch
  br i1 %idle, label %sleep, label %get_up
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %get_up
get_up:
  %more = atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %work
}

; Runs a launch's tasks: on the pool if it is `threaded` and no other Python thread has the pool.
define internal void @launch(ptr %run, ptr %calls, i64 %tasks, i1 %threaded) #0 {
entry:
  %context = load %Run, ptr %run
  %pool = extractvalue %Run %context, 0
  %threads = extractvalue %Run %context, 1
  %frames = extractvalue %Run %context, 2
  %busy = getelementptr %Pool, ptr %pool, i64 0, i32 4
  br i1 %threaded, label %claim, label %alone
claim:
  %was_busy = atomicrmw xchg ptr %busy, i64 1 acquire
  %is_ours = icmp eq i64 %was_busy, 0
  br i1 %is_ours, label %describe, label %alone
alone:
  %task = phi i64 [0, %entry], [0, %claim], [%task.next, %alone]
  call void @run_task(ptr %calls, ptr %frames, i64 %task)
  %task.next = add i64 %task, 1
  %more_tasks = icmp ult i64 %task.next, %tasks
  br i1 %more_tasks, label %alone, label %return
describe:
  %calls.field = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %frames.field = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %unfinished = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store ptr %calls, ptr %calls.field
  store ptr %frames, ptr %frames.field
  %none = atomicrmw add ptr %unfinished, i64 %tasks monotonic
  br label %deal
deal:
  %thread = phi i64 [0, %describe], [%thread.next, %deal]
  %first = phi i64 [0, %describe], [%end, %deal]
  %thread.next = add i64 %thread, 1
  %scaled = mul i64 %thread.next, %tasks
  %end = udiv i64 %scaled, %threads
  %high = shl i64 %end, 32
  %range = or i64 %high, %first
  %queue = getelementptr %Pool, ptr %pool, i64 0, i32 11, i64 %thread
  store atomic i64 %range, ptr %queue release, align 8
  %more_threads = icmp ult i64 %thread.next, %threads
  br i1 %more_threads, label %deal, label %announce
announce:
  %previous = atomicrmw add ptr %pool, i64 1 seq_cst
  %sleepers.field = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %sleepers = load atomic i64, ptr %sleepers.field seq_cst, align 8
  %all_awake = icmp eq i64 %sleepers, 0
  br i1 %all_awake, label %help, label %wake
wake:
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 10
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  br label %help
help:
  call void @drain(ptr %pool, i64 %threads, i64 0)
  br label %wait
wait:
  %finished = call i1 @spin(ptr %unfinished, i64 0, i1 true, i64 $caller_looks)
  br i1 %finished, label %release, label %poll
poll:
  %cancel = extractvalue %Run %context, 3
  call i1 @ofx_poll(ptr %cancel)
  br label %wait
release:
  store atomic i64 0, ptr %busy release, align 8
  br label %return
return:
  ret void
}

; Runs steps up to an END. A step is its kind, its length in words, two operands, and then what it contains.
define internal void @interpret(ptr %run, ptr %steps) #0 {
entry:
  %context = load %Run, ptr %run
  %frames = extractvalue %Run %context, 2
  %cancel = extractvalue %Run %context, 3
  br label %fetch
fetch:
  %step = phi ptr [%steps, %entry], [%following, %advance]
  %head = load [4 x i64], ptr %step
  %kind = extractvalue [4 x i64] %head, 0
  %length = extractvalue [4 x i64] %head, 1
  %operand = extractvalue [4 x i64] %head, 2
  %count = extractvalue [4 x i64] %head, 3
  %contents = getelementptr i64, ptr %step, i64 4
  %place = getelementptr ptr, ptr %frames, i64 %operand
  switch i64 %kind, label %return [
    i64 $LAUNCH, label %launch
    i64 $REPEAT, label %repeat
    i64 $WHILE, label %while
    i64 $BRANCH, label %branch
  ]
launch:
  %threaded = icmp ne i64 %operand, 0
  call void @launch(ptr %run, ptr %contents, i64 %count, i1 %threaded)
  br label %advance
repeat:
  %iteration = phi i64 [0, %fetch], [%iteration.next, %repeat.body]
  %repeat.cancelled = call i1 @ofx_poll(ptr %cancel)
  %repeat.wanted = xor i1 %repeat.cancelled, true
  %remains = icmp slt i64 %iteration, %count
  %repeat.again = and i1 %remains, %repeat.wanted
  br i1 %repeat.again, label %repeat.body, label %advance
repeat.body:
  %counter = load ptr, ptr %place
  %narrow = trunc i64 %iteration to i32
  store i32 %narrow, ptr %counter
  call void @interpret(ptr %run, ptr %contents)
  %iteration.next = add i64 %iteration, 1
  br label %repeat
while:
  %flag = load ptr, ptr %place
  %byte = load i8, ptr %flag
  %holds = icmp ne i8 %byte, 0
  %while.cancelled = call i1 @ofx_poll(ptr %cancel)
  %while.wanted = xor i1 %while.cancelled, true
  %while.again = and i1 %holds, %while.wanted
  br i1 %while.again, label %while.body, label %advance
while.body:
  call void @interpret(ptr %run, ptr %contents)
  br label %while
branch:
  %index.pointer = load ptr, ptr %place
  %index = load i32, ptr %index.pointer
  %distance.pointer = getelementptr i64, ptr %contents, i32 %index
  %distance = load i64, ptr %distance.pointer
  %chosen = getelementptr i64, ptr %contents, i64 %distance
  call void @interpret(ptr %run, ptr %chosen)
  br label %advance
advance:
  %following = getelementptr i64, ptr %step, i64 %length
  %cancelled = load volatile i8, ptr %cancel
  %wanted = icmp eq i8 %cancelled, 0
  br i1 %wanted, label %fetch, label %return
return:
  ret void
}

; The frame is a destination, a source and a size in bytes.
define void @ofx_copy(ptr %frame, i64 %begin, i64 %end) #0 {
  %fields = load { ptr, ptr, i64 }, ptr %frame
  %destination = extractvalue { ptr, ptr, i64 } %fields, 0
  %source = extractvalue { ptr, ptr, i64 } %fields, 1
  %size = extractvalue { ptr, ptr, i64 } %fields, 2
  %first = mul i64 %begin, $copy_unit
  %limit = mul i64 %end, $copy_unit
  %last = call i64 @llvm.smin.i64(i64 %limit, i64 %size)
  %count = sub i64 %last, %first
  %to = getelementptr i8, ptr %destination, i64 %first
  %from = getelementptr i8, ptr %source, i64 %first
  call ptr @memcpy(ptr %to, ptr %from, i64 %count)
  ret void
}

define internal ptr @data_of(ptr %arrays, i64 %position) #0 {
  %items = getelementptr i8, ptr %arrays, i64 $tuple_items
  %item = getelementptr ptr, ptr %items, i64 %position
  %array = load ptr, ptr %item
  %field = getelementptr i8, ptr %array, i64 $array_data
  %data = load ptr, ptr %field
  ret ptr %data
}

; Takes a Python tuple of NumPy arrays: the table, the cancel flag, the workspace, the results and the arguments.
; The table starts with the pool, the number of threads, NumPy's array type, the length that the tuple must
; have, and the number of words in all frames. Each such word follows, as an item of the tuple (or 0 for none)
; and an offset from its data; and then come the steps. The frames are built at the start of the workspace.
define i32 @ofx_run(ptr %arrays) #0 {
entry:
  %run = alloca %Run
  %table = call ptr @data_of(ptr %arrays, i64 0)
  %header = load { ptr, i64, ptr, i64, i64 }, ptr %table
  %array_type = extractvalue { ptr, i64, ptr, i64, i64 } %header, 2
  %expected = extractvalue { ptr, i64, ptr, i64, i64 } %header, 3
  %words = extractvalue { ptr, i64, ptr, i64, i64 } %header, 4
  %length.field = getelementptr i8, ptr %arrays, i64 $tuple_length
  %length = load i64, ptr %length.field
  %items = getelementptr i8, ptr %arrays, i64 $tuple_items
  %is_complete = icmp eq i64 %length, %expected
  br i1 %is_complete, label %check_type, label %refuse
check_type:
  %position = phi i64 [0, %entry], [%position.next, %checked]
  %item = getelementptr ptr, ptr %items, i64 %position
  %array = load ptr, ptr %item
  %type.field = getelementptr i8, ptr %array, i64 $object_type
  %type = load ptr, ptr %type.field
  %is_array = icmp eq ptr %type, %array_type
  br i1 %is_array, label %check_layout, label %refuse
check_layout:
  %flags.field = getelementptr i8, ptr %array, i64 $array_flags
  %flags = load i32, ptr %flags.field
  %layout = and i32 %flags, $dense_flags
  %is_dense = icmp eq i32 %layout, $dense_flags
  br i1 %is_dense, label %checked, label %refuse
checked:
  %position.next = add i64 %position, 1
  %unchecked = icmp ult i64 %position.next, %length
  br i1 %unchecked, label %check_type, label %prepare
prepare:
  %cancel = call ptr @data_of(ptr %arrays, i64 1)
  %frames = call ptr @data_of(ptr %arrays, i64 2)
  %sources = getelementptr i64, ptr %table, i64 5
  br label %fill
fill:
  %word = phi i64 [0, %prepare], [%word.next, %fill.one]
  %source = getelementptr [2 x i64], ptr %sources, i64 %word
  %unfilled = icmp ult i64 %word, %words
  br i1 %unfilled, label %fill.one, label %start
fill.one:
  %pair = load [2 x i64], ptr %source
  %origin = extractvalue [2 x i64] %pair, 0
  %offset = extractvalue [2 x i64] %pair, 1
  %data = call ptr @data_of(ptr %arrays, i64 %origin)
  %is_number = icmp eq i64 %origin, 0
  %base = select i1 %is_number, ptr null, ptr %data
  %address = getelementptr i8, ptr %base, i64 %offset
  %destination = getelementptr ptr, ptr %frames, i64 %word
  store ptr %address, ptr %destination
  %word.next = add i64 %word, 1
  br label %fill
start:
  %pool = extractvalue { ptr, i64, ptr, i64, i64 } %header, 0
  %threads = extractvalue { ptr, i64, ptr, i64, i64 } %header, 1
  %run.0 = insertvalue %Run poison, ptr %pool, 0
  %run.1 = insertvalue %Run %run.0, i64 %threads, 1
  %run.2 = insertvalue %Run %run.1, ptr %frames, 2
  %run.3 = insertvalue %Run %run.2, ptr %cancel, 3
  store %Run %run.3, ptr %run
  call void @interpret(ptr %run, ptr %source)
  %cancelled = load volatile i8, ptr %cancel
  store volatile i8 0, ptr %cancel
  %was_cancelled = icmp ne i8 %cancelled, 0
  %status = select i1 %was_cancelled, i32 $CANCELLED, i32 0
  ret i32 %status
refuse:
  ret i32 $NOT_DENSE
}
