// A parallel scan with any combiner, which docs/algorithms.md describes.
#ifndef OFX_SCANS
#define OFX_SCANS
#define LAMBDA __attribute__((always_inline))

template <class Index> struct ScanPoint { Index outer, position, inner; bool is_inside; };

// Scans one chunk of some lines of an array [OUTER, LENGTH, INNER]. `Plan` has those sizes and a `Tiling`.
//
// `fetch` does an element's loads and `finish` the rest, so that all of a thread's loads are in flight together.
// `total(offset)` reads from [OUTER, CHUNKS, INNER], and `emit(offset, state)` writes there or to the result.
template <class Plan, class State, class Fetch, class Finish, class Combine, class Total, class Emit>
INLINE void scan_chunk(Fetch fetch, Finish finish, Combine combine, Total total, Emit emit) {
  typedef typename Plan::Index Index;
  typedef ScanPoint<Index> Point;
  constexpr u32 WIDTH = Plan::WIDTH, SEGMENTS = Plan::SEGMENTS, ITEMS = Plan::ITEMS, SPAN = SEGMENTS * ITEMS;
  constexpr u32 THREADS = Plan::ROWS * SEGMENTS * WIDTH;
  constexpr Index LENGTH = Plan::LENGTH, INNER = Plan::INNER, LINES = Plan::OUTER * INNER, CHUNKS = Plan::CHUNKS;
  constexpr Index GROUPS = (LINES - 1) / (Plan::ROWS * WIDTH) + 1;
  __shared__ State staged[Plan::STAGED ? THREADS * ITEMS : 1], parts[2][THREADS];
  const u32 segment = threadIdx.x / WIDTH % SEGMENTS, leader = threadIdx.x - segment * WIDTH;
  const Index chunk = blockIdx.x / GROUPS % CHUNKS, first_line = blockIdx.x % GROUPS * (Plan::ROWS * WIDTH);
  const Index line = first_line + threadIdx.x / (SEGMENTS * WIDTH) * WIDTH + threadIdx.x % WIDTH;

  // What lies past an end repeats the last element. Nothing that is stored depends on it.
  const auto point = [&](Index start, u32 item) LAMBDA {
    const u32 at = item * THREADS + threadIdx.x;
    const Index outer = Plan::STAGED ? first_line / INNER + (Plan::ROWS > 1 ? at / (SPAN * WIDTH) : 0) : line / INNER;
    const u32 along = Plan::ROWS > 1 ? at / WIDTH % SPAN : at / WIDTH;
    const Index step = start + (Plan::STAGED ? along : segment * ITEMS + item);
    const bool has_line = LINES % (Plan::ROWS * WIDTH) == 0 || outer < Plan::OUTER;
    const bool has_step = LENGTH % SPAN == 0 || step < LENGTH;
    const Index position = has_step ? step : LENGTH - 1;
    return Point{has_line ? outer : Plan::OUTER - 1, Plan::REVERSE ? LENGTH - 1 - position : position,
                 Plan::STAGED ? at % WIDTH : line % INNER, has_line && has_step};
  };
  // For each segment of each line, its value combined with those of the segments before it.
  u32 turn = 0;
  const auto scan_segments = [&](State value) LAMBDA -> const State* {
#pragma unroll
    for (u32 distance = 1;; distance *= 2) {
      State* const shown = parts[turn ^= 1];
      shown[threadIdx.x] = value;
      __syncthreads();
      if (distance >= SEGMENTS) return shown;
      if (segment >= distance) value = combine(shown[threadIdx.x - distance * WIDTH], value);
    }
  };

  const Index totals = (line < LINES ? line / INNER * CHUNKS * INNER + line % INNER : 0);
  State carry = {};
  bool has_carry = CHUNKS > 1 && !Plan::TOTALS && chunk > 0;
  if (Plan::TOTALS && chunk == CHUNKS - 1) return;
  if (has_carry) {
    const Index share = (chunk + SEGMENTS - 1) / SEGMENTS, begin = segment * share;
    const Index end = begin + share < chunk ? begin + share : chunk;
    carry = total(totals + (begin < chunk ? begin : 0) * INNER);
#pragma unroll 4
    for (Index other = begin + 1; other < end; other++) carry = combine(carry, total(totals + other * INNER));
    if (SEGMENTS > 1) carry = scan_segments(carry)[leader + (chunk - 1) / share * WIDTH];
  }

#pragma unroll 1
  for (Index tile = 0; tile < Plan::TILES; tile++) {
    const Index start = (chunk * Plan::TILES + tile) * SPAN;
    if (start >= LENGTH) break;
    decltype(fetch(point(0, 0))) loaded[ITEMS];
    State items[ITEMS];
#pragma unroll
    for (u32 item = 0; item < ITEMS; item++) loaded[item] = fetch(point(start, item));
#pragma unroll
    for (u32 item = 0; item < ITEMS; item++) items[item] = finish(point(start, item), loaded[item]);
    State* const own = staged + (Plan::STAGED ? threadIdx.x / WIDTH * ITEMS * WIDTH + threadIdx.x % WIDTH : 0);
    if (Plan::STAGED) {
#pragma unroll
      for (u32 item = 0; item < ITEMS; item++) staged[item * THREADS + threadIdx.x] = items[item];
      __syncthreads();
#pragma unroll
      for (u32 item = 0; item < ITEMS; item++) items[item] = own[item * WIDTH];
    }
#pragma unroll
    for (u32 item = 1; item < ITEMS; item++) items[item] = combine(items[item - 1], items[item]);

    State before = carry;
    const bool has_before = has_carry || segment > 0;
    carry = has_carry && segment == 0 ? combine(carry, items[ITEMS - 1]) : items[ITEMS - 1];
    if (SEGMENTS > 1 || Plan::STAGED) {
      const State* const running = scan_segments(carry);
      if (segment > 0) before = running[threadIdx.x - WIDTH];
      carry = running[leader + (SEGMENTS - 1) * WIDTH];
    }
    has_carry = true;
    if (Plan::TOTALS) continue;

    if (has_before) {
#pragma unroll
      for (u32 item = 0; item < ITEMS; item++) items[item] = combine(before, items[item]);
    }
    if (Plan::STAGED) {
#pragma unroll
      for (u32 item = 0; item < ITEMS; item++) own[item * WIDTH] = items[item];
      __syncthreads();
#pragma unroll
      for (u32 item = 0; item < ITEMS; item++) items[item] = staged[item * THREADS + threadIdx.x];
    }
#pragma unroll
    for (u32 item = 0; item < ITEMS; item++) {
      const Point at = point(start, item);
      if (at.is_inside) emit((at.outer * LENGTH + at.position) * INNER + at.inner, items[item]);
    }
  }
  if (Plan::TOTALS && segment == 0 && line < LINES) emit(totals + chunk * INNER, carry);
}
#endif
