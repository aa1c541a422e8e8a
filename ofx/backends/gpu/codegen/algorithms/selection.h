// The kernels of a radix select, which docs/algorithms.md describes. They follow sorting.h.
#ifndef OFX_SELECTION
#define OFX_SELECTION
namespace sorting {

// A search for one element: the digits of its rank that are known, and how many that share those come before it.
struct Search { u64 rank, before; };

// Calls `visit(rank, position)` for some keys, with several loads in flight for each thread.
template <class Key, int THREADS, class Visit>
INLINE void visit_ranks(const typename Key::Bits* keys, u32 first, u32 end, Visit visit) {
  const int ITEMS = 16;
#pragma unroll 1
  for (u32 at = first + threadIdx.x; at < end; at += ITEMS * THREADS) {
    typename Key::Bits bits[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; item++) bits[item] = at + item * THREADS < end ? (keys + at)[item * THREADS] : 0;
#pragma unroll
    for (int item = 0; item < ITEMS; item++)
      if (at + item * THREADS < end) visit(Key::rank(bits[item]), at + item * THREADS);
  }
}

// In each chunk of each row, and for each of the row's first SEARCHES, how often each digit follows the known ones.
template <class Key, int THREADS, int SEARCHES>
INLINE void count_candidates(const typename Key::Bits* keys, const Search* searches, u32* table, u32 length, u32 chunk,
                             u32 count, u32 shift) {
  typedef typename Key::Bits Bits;
  __shared__ u32 counts[SEARCHES * DIGITS];
  const u32 chunks = (length - 1) / chunk + 1, first = blockIdx.x % chunks * chunk;
  const u32 end = length - first < chunk ? length : first + chunk;
  keys += (u64)(blockIdx.x / chunks) * length;
  const Bits mask = (u64)-DIGITS << shift;
  Bits known[SEARCHES];
#pragma unroll
  for (int search = 0; search < SEARCHES; search++) known[search] = searches[blockIdx.x / chunks * count + search].rank;
  for (u32 at = threadIdx.x; at < SEARCHES * DIGITS; at += THREADS) counts[at] = 0;
  __syncthreads();
  visit_ranks<Key, THREADS>(keys, first, end, [&](Bits rank, u32) {
#pragma unroll
    for (int search = 0; search < SEARCHES; search++)
      if ((rank & mask) == known[search]) atomicAdd(counts + search * DIGITS + digit_of(rank, shift), 1u);
  });
  __syncthreads();
  for (u32 at = threadIdx.x; at < SEARCHES * DIGITS; at += THREADS)
    table[(u64)blockIdx.x * SEARCHES * DIGITS + at] = counts[at];
}

// Whether the element that has `before` before it is among this thread's `count`. If so, it then counts from there.
INLINE bool holds(u32 count, u32& before, u32* sums) {
  before -= sum_before(count, sums);
  return threadIdx.x < DIGITS && before < count;
}

// Each of a row's `count` searches learns one more digit. `table` has `counted` of them, or one for all.
template <int THREADS>
INLINE void choose_digit(const u32* table, const Search* searches, Search* next, u32 chunks, u32 count, u32 counted,
                         u32 shift) {
  const int LANES = 4, TEAM = DIGITS / LANES, TEAMS = THREADS / TEAM, ITEMS = 8;
  __shared__ Pack<u32, LANES> parts[TEAMS][TEAM];
  __shared__ u32 sums[DIGITS / WAVEFRONT];
  table += ((u64)(blockIdx.x / count) * chunks * counted + blockIdx.x % counted) * DIGITS + threadIdx.x % TEAM * LANES;
  Pack<u32, LANES> part = {};
#pragma unroll 1
  for (u32 chunk = threadIdx.x / TEAM; chunk < chunks; chunk += ITEMS * TEAMS) {
    Pack<u32, LANES> loaded[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; item++)
      loaded[item] = load<LANES>(table + (chunk + item * TEAMS) * counted * DIGITS, chunk + item * TEAMS < chunks);
#pragma unroll
    for (int at = 0; at < ITEMS * LANES; at++) part.at[at % LANES] += loaded[at / LANES].at[at % LANES];
  }
  parts[threadIdx.x / TEAM][threadIdx.x % TEAM] = part;
  __syncthreads();
  u32 total = 0;
#pragma unroll
  for (int team = 0; team < TEAMS; team++) total += parts[team][threadIdx.x / LANES % TEAM].at[threadIdx.x % LANES];
  u32 before = searches[blockIdx.x].before;
  if (holds(total, before, sums)) next[blockIdx.x] = {searches[blockIdx.x].rank | (u64)threadIdx.x << shift, before};
}

// The position of each element whose whole rank is known. The last `table` tells its chunk, of at most DIGITS, and
// that is cut into as many shares, again and again.
template <class Key>
INLINE void locate(const typename Key::Bits* keys, const Search* searches, const u32* table, u32* positions, u32 length,
                   u32 chunk, u32 count, u32 counted) {
  __shared__ u32 sums[DIGITS / WAVEFRONT], matches[DIGITS], chosen[2];
  const u32 chunks = (length - 1) / chunk + 1;
  const typename Key::Bits rank = searches[blockIdx.x].rank;
  keys += (u64)(blockIdx.x / count) * length;
  table += ((u64)(blockIdx.x / count) * chunks * counted + blockIdx.x % counted) * DIGITS + digit_of(rank, 0);
  u32 found = threadIdx.x < chunks ? table[threadIdx.x * counted * DIGITS] : 0;
  u32 first = 0, end = length, share = chunk, before = searches[blockIdx.x].before;
  while (true) {
    if (holds(found, before, sums)) chosen[0] = first + threadIdx.x * share, chosen[1] = before;
    matches[threadIdx.x] = 0;
    __syncthreads();
    first = chosen[0], before = chosen[1];
    if (share == 1) break;
    end = end - first < share ? end : first + share;
    share = (share - 1) / DIGITS + 1;
    visit_ranks<Key, DIGITS>(keys, first, end, [&](typename Key::Bits other, u32 at) {
      if (other == rank) atomicAdd(matches + (at - first) / share, 1u);
    });
    __syncthreads();
    found = matches[threadIdx.x];
  }
  if (threadIdx.x == 0) positions[blockIdx.x] = first;
}

}  // namespace sorting
#endif
