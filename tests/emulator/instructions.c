
// AMD's intrinsics, from the manuals of its instruction sets: `llvm.amdgcn.s.barrier` is `amdgcn_s_barrier`.
#define SITE __builtin_return_address(0)
#define LANE (thread % launch->lanes)

uint32_t amdgcn_workitem_id_x(void) { return thread; }
uint32_t amdgcn_workitem_id_y(void) { return 0; }
uint32_t amdgcn_workitem_id_z(void) { return 0; }
uint32_t amdgcn_workgroup_id_x(void) { return block[0]; }
uint32_t amdgcn_workgroup_id_y(void) { return block[1]; }
uint32_t amdgcn_workgroup_id_z(void) { return block[2]; }
uint32_t amdgcn_wavefrontsize(void) { return launch->lanes; }
const char* amdgcn_implicitarg_ptr(void) { return launch->arguments + launch->hidden_offset; }

// The start of an hsa_kernel_dispatch_packet_t.
const void* amdgcn_dispatch_ptr(void) {
  static struct Packet { uint16_t header, setup, block[3], reserved; uint32_t grid[3]; } packet;
  const uint64_t* blocks = launch->blocks;
  packet = (struct Packet){0, 3, {launch->threads, 1, 1}, 0, {blocks[0] * launch->threads, blocks[1], blocks[2]}};
  return &packet;
}

void amdgcn_s_barrier(void) { park(AT_BARRIER, SITE); }
void amdgcn_s_barrier_signal(int barrier) {}
void amdgcn_s_barrier_wait(short barrier) { park(AT_BARRIER, SITE); }
void amdgcn_sched_barrier(int mask) {}
void amdgcn_s_waitcnt(int counts) {}
void amdgcn_s_setprio(short priority) {}

uint32_t amdgcn_mbcnt_lo(uint32_t mask, uint32_t base) { return base + __builtin_popcount(mask & ~(~0ull << LANE)); }
uint32_t amdgcn_mbcnt_hi(uint32_t mask, uint32_t base) {
  return base + __builtin_popcount(mask & ~(~0ull << LANE) >> 32);
}

// What each lane shows to its wavefront. Two sets take turns, as one lane may run ahead to the next exchange.
typedef union { uint32_t word; struct { float a[16], b[16]; }; } Offer;
static Offer offers[2][64];
#define OFFER (offers[exchanges % 2][LANE])

static const Offer* exchange(const void* site) {
  const Offer* all = offers[exchanges % 2];
  park(AT_EXCHANGE, site);
  return all;
}

void amdgcn_wave_barrier(void) { exchange(SITE); }

uint32_t amdgcn_ds_bpermute(uint32_t address, uint32_t word) {
  OFFER.word = word;
  const Offer* all = exchange(SITE);
  const uint32_t source = address / 4 % launch->lanes;
  return active_lanes >> source & 1 ? all[source].word : 0;
}

uint32_t amdgcn_readfirstlane_i32(uint32_t word) {
  OFFER.word = word;
  const Offer* all = exchange(SITE);
  return all[__builtin_ctzll(active_lanes)].word;
}

uint64_t amdgcn_ballot_i64(uint32_t vote) {
  OFFER.word = vote & 1;
  const Offer* all = exchange(SITE);
  uint64_t votes = 0;
  for (int lane = 0; lane < 64; lane++) votes |= (uint64_t)all[lane].word << lane;
  return votes & active_lanes;
}
uint32_t amdgcn_ballot_i32(uint32_t vote) { return amdgcn_ballot_i64(vote); }

// The result's bytes are chosen from the eight of `high` and `low`; selectors from 8 up are signs and constants.
uint32_t amdgcn_perm(uint32_t high, uint32_t low, uint32_t selectors) {
  const uint64_t both = (uint64_t)high << 32 | low;
  uint32_t result = 0;
  for (int at = 0; at < 32; at += 8) {
    const uint32_t s = selectors >> at & 255;
    const uint8_t byte = s < 8 ? both >> 8 * s : s < 12 ? -(both >> (16 * (s - 8) + 15) & 1) : -(s > 12);
    result |= (uint32_t)byte << at;
  }
  return result;
}

// D = A B + C on a tile of `side` by `side`. `matrices.py` says where the elements are.
typedef struct {
  int32_t lanes, side, depth, operand_slots, sum_slots, format, b_format, duplicated;
  // For each k, the first of `side` lanes that hold a column of A and a row of B, and the slot in those lanes.
  int32_t first_lane[32], slot[32];
  // For each group of `side` lanes and each of their slots, the row of D. The column is the lane within the group.
  int32_t row[4][16];
} Tile;
enum { HALF, BFLOAT, SINGLE, BYTE, FLUSHED_HALF, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ };

static float widen_code(uint8_t code, int format) {
  const int is_fnuz = format >= E4M3_FNUZ, places = format == E4M3 || format == E4M3_FNUZ ? 3 : 2, size = code & 127;
  if (is_fnuz ? code == 128 : size > (format == E4M3 ? 126 : 124)) return NAN;
  const int exponent = size >> places, bias = (1 << (6 - places)) - 1 + is_fnuz;
  const float value = ldexpf(size % (1 << places) + (exponent ? 1 << places : 0), exponent + !exponent - bias - places);
  return copysignf(format == E5M2 && size == 124 ? INFINITY : value, code & 128 ? -1 : 1);
}

static float widen(const void* elements, int at, int format) {
  if (format == SINGLE) return ((const float*)elements)[at];
  if (format >= E4M3) return widen_code(((const uint8_t*)elements)[at], format);
  if (format == BYTE) return ((const int8_t*)elements)[at];
  const uint16_t bits = ((const uint16_t*)elements)[at];
  if (format == FLUSHED_HALF) return _cvtsh_ss(bits & 0x7c00 ? bits : bits & 0x8000);
  return format == HALF ? _cvtsh_ss(bits) : (union { uint32_t bits; float value; }){(uint32_t)bits << 16}.value;
}

void multiply_tile(const Tile* tile, const void* a, const void* b, float* sums, uint32_t modifiers) {
  if (modifiers) fault("uses a matrix instruction with cbsz, abid, blgp, clamping or unsigned bytes, which is not emulated");
  Offer* own = &OFFER;
  for (int slot = 0; slot < tile->operand_slots; slot++)
    own->a[slot] = widen(a, slot, tile->format), own->b[slot] = widen(b, slot, tile->b_format);
  const Offer* all = exchange(tile);
  if (launch->lanes != tile->lanes || __builtin_popcountll(active_lanes) != tile->lanes)
    fault("starts a matrix instruction without all %d lanes", tile->lanes);
  if (tile->duplicated && memcmp(own, all + LANE % tile->side, sizeof *own))
    fault("gives a WMMA instruction other operands than the lane 16 below it");
  for (int slot = 0; slot < tile->sum_slots; slot++) {
    const int i = tile->row[LANE / tile->side][slot], j = LANE % tile->side;
    double sum = tile->format == BYTE ? (double)((int32_t*)sums)[slot] : sums[slot];
    for (int k = 0; k < tile->depth; k++)
      sum += (double)all[tile->first_lane[k] + i].a[tile->slot[k]] * all[tile->first_lane[k] + j].b[tile->slot[k]];
    if (tile->format == BYTE) ((int32_t*)sums)[slot] = (int64_t)sum;
    else sums[slot] = sum;
  }
}

// The hardware's single-precision approximations take and give no denormals. Here they are otherwise exact.
static float flush(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
float amdgcn_rcp_f32(float x) { return flush(1 / flush(x)); }
float amdgcn_rsq_f32(float x) { return 1 / sqrt(flush(x)); }
float amdgcn_sqrt_f32(float x) { return sqrtf(flush(x)); }
float amdgcn_log_f32(float x) { return log2f(flush(x)); }
float amdgcn_exp2_f32(float x) { return flush(exp2f(x)); }
double amdgcn_rcp_f64(double x) { return 1 / x; }
double amdgcn_rsq_f64(double x) { return 1 / sqrt(x); }

float amdgcn_frexp_mant_f32(float x) { return frexpf(x, &(int){0}); }
double amdgcn_frexp_mant_f64(double x) { return frexp(x, &(int){0}); }
int amdgcn_frexp_exp_i32_f64(double x) { return isfinite(x) && x ? ilogb(x) + 1 : 0; }
int amdgcn_frexp_exp_i32_f32(float x) { return amdgcn_frexp_exp_i32_f64(x); }

// The binary digits of 2/pi after the point, which `kernels.py` fills in.
char two_over_pi[1201];

double amdgcn_trig_preop_f64(double x, uint32_t segment) {
  const int exponent = (union { double value; uint64_t bits; }){x}.bits >> 52 & 2047;
  const unsigned shift = segment % 32 * 53 + (exponent > 1077 ? exponent - 1077 : 0);
  double digits = 0;
  for (unsigned at = shift; at < shift + 53; at++) digits = 2 * digits + (at < sizeof two_over_pi && two_over_pi[at]);
  return ldexp(digits, -53 - (int)shift + (exponent >= 1968 ? 128 : 0));
}

// LLVM calls this for a conversion that x86 lacks. The result is in the low bits of a vector register.
float __truncsfbf2(float x) {
  union { float value; uint32_t bits; } both = {x};
  both.bits = (x != x ? both.bits | 0x400000 : both.bits + 0x7fff + (both.bits >> 16 & 1)) >> 16;
  return both.value;
}
