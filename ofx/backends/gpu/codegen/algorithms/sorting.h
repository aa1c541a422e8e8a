// The kernels of a sort, which docs/algorithms.md describes. Keys move as their own bits, and compare by `rank`.
#ifndef OFX_SORTING
#define OFX_SORTING
namespace sorting {

template <class T> struct Unsigned {
  typedef T Bits;
  INLINE T rank(T bits) { return bits; }
};
template <class T> struct Signed {
  typedef T Bits;
  INLINE T rank(T bits) { return bits ^ (T)1 << (8 * sizeof(T) - 1); }
};
// The two zeros have one rank, and so has every NaN: the last.
template <class T, T INFINITE> struct Floating {
  typedef T Bits;
  INLINE T rank(T bits) {
    const T SIGN = (T)1 << (8 * sizeof(T) - 1), size = bits & ~SIGN;
    return size > INFINITE ? (T)-1 : bits & SIGN ? SIGN - size : SIGN + size;
  }
};

const int DIGITS = 256;
template <class T> INLINE u32 digit_of(T rank, u32 shift) { return (u32)(rank >> shift) % DIGITS; }

#ifdef __CUDACC_RTC__
typedef u32 Lanes;
INLINE void sync_wavefront() { __syncwarp(); }
// The lanes that agree with this one on `bit` of `word`. In C++ it takes half as many instructions again.
INLINE Lanes agreeing(u32 word, u32 bit) {
  Lanes lanes;
  asm volatile("{ .reg .pred set; and.b32 %0, %1, %2; setp.ne.u32 set, %0, 0; vote.ballot.sync.b32 %0, set, -1; "
               "@!set not.b32 %0, %0; }" : "=r"(lanes) : "r"(word), "r"(bit));
  return lanes;
}
#else
#if WAVEFRONT == 64
typedef u64 Lanes;
INLINE Lanes ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
#else
typedef u32 Lanes;
INLINE Lanes ballot(bool vote) { return __builtin_amdgcn_ballot_w32(vote); }
#endif
INLINE void sync_wavefront() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
INLINE Lanes agreeing(u32 word, u32 bit) { return ballot(word & bit) ^ (word & bit ? 0 : ~(Lanes)0); }
#endif
INLINE u32 count_lanes(u32 lanes) { return __popc(lanes); }
INLINE u32 count_lanes(u64 lanes) { return __popcll(lanes); }

// For each of the first DIGITS threads, the sum of `value` over those before it. The whole block must call this.
template <class T> INLINE T sum_before(T value, T* sums) {
  T before = 0;
  if (threadIdx.x < DIGITS) {
#pragma unroll
    for (int distance = 1; distance < WAVEFRONT; distance *= 2) {
      const T other = swap_lanes(value, distance);
      before += threadIdx.x & distance ? other : 0;
      value += other;
    }
    if (threadIdx.x % WAVEFRONT == 0) sums[threadIdx.x / WAVEFRONT] = value;
  }
  __syncthreads();
#pragma unroll
  for (int wave = 0; wave < DIGITS / WAVEFRONT - 1; wave++) before += wave < threadIdx.x / WAVEFRONT ? sums[wave] : 0;
  return before;
}

// Elements that a block holds in registers. Each wavefront has a run of them, and its lanes have neighbours.
template <int THREADS, int ITEMS> struct Tile {
  static const int SIZE = THREADS * ITEMS, WAVES = THREADS / WAVEFRONT;
  typedef u16 Counts[WAVES][DIGITS];

  INLINE u32 slot(int item) { return (threadIdx.x / WAVEFRONT * ITEMS + item) * WAVEFRONT + threadIdx.x % WAVEFRONT; }

  // The slots that the elements take when they are in stable order of `digit(item)`. `start(count)` is given how many
  // elements have the digit that is the thread's number, and returns the first slot of those.
  template <class Digit, class Start>
  INLINE void place(u32 (&places)[ITEMS], Counts& counts, Digit digit, Start start) {
    const u32 lane = threadIdx.x % WAVEFRONT;
    u16* const own = counts[threadIdx.x / WAVEFRONT];
#pragma unroll
    for (int at = 0; at < DIGITS; at += WAVEFRONT) own[at + lane] = 0;
    sync_wavefront();
#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
      const u32 value = digit(item);
      Lanes peers = ~(Lanes)0;
#pragma unroll
      for (u32 bit = 1; bit < DIGITS; bit *= 2) peers &= agreeing(value, bit);
      places[item] = own[value] + count_lanes(peers & (((Lanes)1 << lane) - 1));
      sync_wavefront();
      if (peers >> lane == 1) own[value] = places[item] + 1;
      sync_wavefront();
    }
    __syncthreads();
    u32 count = 0;
    if (threadIdx.x < DIGITS) {
#pragma unroll
      for (int wave = 0; wave < WAVES; wave++) count += counts[wave][threadIdx.x];
    }
    u32 next = start(count);
    if (threadIdx.x < DIGITS) {
#pragma unroll
      for (int wave = 0; wave < WAVES; wave++) {
        const u32 held = counts[wave][threadIdx.x];
        counts[wave][threadIdx.x] = next;
        next += held;
      }
    }
    __syncthreads();
#pragma unroll
    for (int item = 0; item < ITEMS; item++) places[item] += own[digit(item)];
  }

  // Moves each value to its place. A barrier must come between this and the next use of `memory`.
  template <class T> INLINE void exchange(T (&values)[ITEMS], const u32 (&places)[ITEMS], void* memory) {
#pragma unroll
    for (int item = 0; item < ITEMS; item++) ((T*)memory)[places[item]] = values[item];
    __syncthreads();
#pragma unroll
    for (int item = 0; item < ITEMS; item++) values[item] = ((T*)memory)[slot(item)];
  }
};

// How often each digit occurs in each tile of each row.
template <class Key, int THREADS, int ITEMS>
INLINE void count_digits(const typename Key::Bits* keys, u32* table, u32 length, u32 shift) {
  const u32 SIZE = THREADS * ITEMS, tiles = (length + SIZE - 1) / SIZE, first = blockIdx.x % tiles * SIZE;
  __shared__ u32 counts[DIGITS];
  keys += (u64)(blockIdx.x / tiles) * length + first + threadIdx.x;
  const int left = length - first - threadIdx.x;
  typename Key::Bits bits[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; item++) bits[item] = item * THREADS < left ? keys[item * THREADS] : 0;
  if (threadIdx.x < DIGITS) counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (int item = 0; item < ITEMS; item++)
    if (item * THREADS < left) atomicAdd(counts + digit_of(Key::rank(bits[item]), shift), 1u);
  __syncthreads();
  if (threadIdx.x < DIGITS) table[(u64)blockIdx.x * DIGITS + threadIdx.x] = counts[threadIdx.x];
}

// What moves with the keys.
enum Payload { NOTHING, POSITIONS, VALUES };

// Puts each row in stable order of one digit. `table` is from `count_digits`, and if SUMMED runs up over the tiles.
template <class Key, class Value, int THREADS, int ITEMS, bool SUMMED, bool KEYS, Payload PAYLOAD>
INLINE void move_by_digit(const typename Key::Bits* keys, const u32* table, const Value* values,
                          typename Key::Bits* moved_keys, Value* moved_values, u32 length, u32 shift) {
  typedef typename Key::Bits Bits;
  typedef Tile<THREADS, ITEMS> Block;
  __shared__ Pack<u8, 16> memory[Block::SIZE * (sizeof(Bits) > sizeof(Value) ? sizeof(Bits) : sizeof(Value)) / 16];
  __shared__ typename Block::Counts counts;
  __shared__ u32 leaps[DIGITS];
  __shared__ u64 sums[DIGITS / WAVEFRONT];
  const u32 tiles = (length + Block::SIZE - 1) / Block::SIZE, tile = blockIdx.x % tiles, first = tile * Block::SIZE;
  const u64 row = (u64)(blockIdx.x / tiles) * length;
  const u32 left = length - first;

  Bits bits[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; item++)
    bits[item] = Block::slot(item) < left ? (keys + row + first)[Block::slot(item)] : 0;
  u32 earlier = 0, total = 0;
  if (threadIdx.x < DIGITS) {
    table += (u64)(blockIdx.x - tile) * DIGITS + threadIdx.x;
    if (SUMMED) earlier = tile ? table[(tile - 1) * DIGITS] : 0, total = table[(tiles - 1) * DIGITS];
#pragma unroll 8
    for (u32 other = 0; !SUMMED && other < tiles; other++) {
      earlier += other < tile ? table[other * DIGITS] : 0;
      total += table[other * DIGITS];
    }
  }
  // What lies past the end of the row has the last digit, and so stays there.
  const auto digit = [&](int item) {
    return Block::slot(item) < left ? digit_of(Key::rank(bits[item]), shift) : DIGITS - 1;
  };
  u32 places[ITEMS];
  Block::place(places, counts, digit, [&](u32 count) {
    const u64 starts = sum_before((u64)total << 32 | count, sums);
    if (threadIdx.x < DIGITS) leaps[threadIdx.x] = (u32)(starts >> 32) + earlier - (u32)starts;
    return (u32)starts;
  });

  // Ordering the tile first lets neighbouring lanes write neighbouring addresses.
  Block::exchange(bits, places, memory);
  Value carried[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; item++) {
    const u32 slot = Block::slot(item);
    carried[item] = PAYLOAD == VALUES && slot < left ? (values + row + first)[slot] : first + slot;
  }
  u8 digits[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; item++) {
    const u32 slot = Block::slot(item);
    digits[item] = digit_of(Key::rank(bits[item]), shift);
    if (KEYS && slot < left) (moved_keys + row)[leaps[digits[item]] + slot] = bits[item];
  }
  if (PAYLOAD == NOTHING) return;
  __syncthreads();
  Block::exchange(carried, places, memory);
#pragma unroll
  for (int item = 0; item < ITEMS; item++)
    if (Block::slot(item) < left) (moved_values + row)[leaps[digits[item]] + Block::slot(item)] = carried[item];
}

// The positions that sort each row, which fits in a tile.
template <class Key, int THREADS, int ITEMS>
INLINE void order_in_block(const typename Key::Bits* keys, u32* order, u32 length) {
  typedef typename Key::Bits Bits;
  typedef Tile<THREADS, ITEMS> Block;
  __shared__ Pack<u8, 16> memory[Block::SIZE * (sizeof(Bits) > 2 ? sizeof(Bits) : 2) / 16];
  __shared__ typename Block::Counts counts;
  __shared__ u32 sums[DIGITS / WAVEFRONT];
  const u64 row = (u64)blockIdx.x * length;
  Bits ranks[ITEMS];
  u16 positions[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; item++) {
    positions[item] = Block::slot(item);
    ranks[item] = Block::slot(item) < length ? Key::rank((keys + row)[Block::slot(item)]) : (Bits)-1;
  }
#pragma unroll 1
  for (u32 shift = 0; shift < 8 * sizeof(Bits); shift += 8) {
    u32 places[ITEMS];
    const auto digit = [&](int item) { return digit_of(ranks[item], shift); };
    Block::place(places, counts, digit, [&](u32 count) { return sum_before(count, sums); });
    Block::exchange(positions, places, memory);
    if (shift + 8 == 8 * sizeof(Bits)) break;
    __syncthreads();
    Block::exchange(ranks, places, memory);
  }
#pragma unroll
  for (int item = 0; item < ITEMS; item++)
    if (Block::slot(item) < length) (order + row)[Block::slot(item)] = positions[item];
}

// A rank with its position below it. No two are equal, so any network sorts them stably.
struct Wide { u64 rank; u32 position; };
INLINE Wide tagged(u64 rank, u16 position) { return {rank, position}; }
INLINE u64 tagged(u32 rank, u16 position) { return (u64)rank << 32 | position; }
INLINE u32 tagged(u16 rank, u16 position) { return (u32)rank << 16 | position; }
INLINE u32 tagged(u8 rank, u16 position) { return (u32)rank << 16 | position; }
template <class T> INLINE u16 position_of(T item) { return item; }
INLINE u16 position_of(Wide item) { return item.position; }
template <class T> INLINE bool precedes(T a, T b) { return a < b; }
INLINE bool precedes(Wide a, Wide b) { return (a.rank < b.rank) | ((a.rank == b.rank) & (a.position < b.position)); }
template <class T> INLINE T choose(bool first, T a, T b) { return first ? a : b; }
INLINE Wide choose(bool first, Wide a, Wide b) { return {first ? a.rank : b.rank, first ? a.position : b.position}; }
template <class T> INLINE T from_lane(T item, int distance) { return swap_lanes(item, distance); }
INLINE Wide from_lane(Wide item, int distance) {
  return {swap_lanes(item.rank, distance), swap_lanes(item.position, distance)};
}

// Orders each of a thread's items with the one whose number differs by the bits of MASK.
template <int MASK, class T, int ITEMS> INLINE void order_pairs(T (&items)[ITEMS]) {
#pragma unroll
  for (int item = 0; item < ITEMS; item++) {
    if (item >= (item ^ MASK)) continue;
    const T a = items[item], b = items[item ^ MASK];
    items[item] = choose(precedes(a, b), a, b), items[item ^ MASK] = choose(precedes(a, b), b, a);
  }
}
template <int WIDTH, class T, int ITEMS> INLINE void merge_items(T (&items)[ITEMS]) {
  if constexpr (WIDTH > 1) order_pairs<WIDTH / 2>(items), merge_items<WIDTH / 2>(items);
}
template <int WIDTH, class T, int ITEMS> INLINE void sort_items(T (&items)[ITEMS]) {
  if constexpr (WIDTH > 1) sort_items<WIDTH / 2>(items), order_pairs<WIDTH - 1>(items), merge_items<WIDTH / 2>(items);
}
// As `order_pairs`, with the partner in the lane `distance` away.
template <int MASK, class T, int ITEMS> INLINE void order_across(T (&items)[ITEMS], int distance) {
  const bool is_lower = threadIdx.x < (threadIdx.x ^ distance);
  T others[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; item++) others[item] = from_lane(items[item ^ MASK], distance);
#pragma unroll
  for (int item = 0; item < ITEMS; item++)
    items[item] = choose(precedes(others[item], items[item]) == is_lower, others[item], items[item]);
}

// The positions that sort the middle axis of [rows / inner, length, inner], by a bitonic network in TEAM lanes.
template <class Key, int THREADS, int TEAM, int ITEMS>
INLINE void order_in_lanes(const typename Key::Bits* keys, u32* order, u64 rows, u32 length, u64 inner) {
  typedef typename Key::Bits Bits;
  // The padding keeps both threads and rows in different banks.
  const int ROWS = THREADS / TEAM, STRIDE = ITEMS + 2, LINE = TEAM * STRIDE + (TEAM > 1 ? 2 : 0);
  __shared__ u16 positions[ROWS * LINE];
  const auto start_of = [&](u64 row) { return row / inner * inner * length + row % inner; };
  const u64 first = (u64)blockIdx.x * ROWS, own = first + threadIdx.x / TEAM;
  keys += start_of(own);
  decltype(tagged(Bits(), 0)) items[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; item++) {
    const u32 position = item * TEAM + threadIdx.x % TEAM;
    items[item] = tagged(own < rows && position < length ? Key::rank(keys[position * inner]) : (Bits)-1, position);
  }
  sort_items<ITEMS>(items);
#pragma unroll 1
  for (int lanes = 2; lanes <= TEAM; lanes *= 2) {
    order_across<ITEMS - 1>(items, lanes - 1);
#pragma unroll 1
    for (int distance = lanes / 4; distance; distance /= 2) order_across<0>(items, distance);
    merge_items<ITEMS>(items);
  }
#pragma unroll
  for (int item = 0; item < ITEMS; item++)
    positions[threadIdx.x / TEAM * LINE + threadIdx.x % TEAM * STRIDE + item] = position_of(items[item]);
  __syncthreads();
  for (u32 at = threadIdx.x; at < ROWS * length; at += THREADS) {
    const u32 row = inner > 1 ? at % ROWS : at / length, place = inner > 1 ? at / ROWS : at % length;
    const u32 position = positions[row * LINE + place / ITEMS * STRIDE + place % ITEMS];
    if (first + row < rows) order[start_of(first + row) + place * inner] = position;
  }
}

}  // namespace sorting
#endif
