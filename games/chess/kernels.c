/* The rules for one board at a time, as C for a CPU and as CUDA with a thread a board.
 *
 * `movegen.py` and `listing.py` are the same rules in tensors, and tests hold the two equal in every field.
 * `pieces.py` explains the board, and `tables.py` the tables.
 */

typedef unsigned long long u64;
typedef long long i64;
typedef unsigned char u8;

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#define FUNCTION static __device__ __forceinline__
#define EACH_ROW for (i64 row = blockIdx.x * (i64)blockDim.x + threadIdx.x; row < rows; row = rows)
#define REFUSE __trap()
#define FINISH return
#define UNROLLED _Pragma("unroll")
#define count_bits __popcll
#define leading_zeros __clzll
#define trailing_zeros(bits) (__ffsll(bits) - 1)
#else
#define KERNEL int
#define FUNCTION static inline __attribute__((always_inline))
#define EACH_ROW for (i64 row = 0; row < rows; row++)
#define REFUSE return 1
#define FINISH return 0
#define UNROLLED _Pragma("GCC unroll 16")
#define count_bits __builtin_popcountll
#define leading_zeros __builtin_clzll
#define trailing_zeros __builtin_ctzll
#endif

enum { PAWNS, KNIGHTS, DIAGONAL, STRAIGHT, KINGS, OCCUPIED, MINE, FLAGS };  /* The bits of a square's byte. */
enum { NORTH, NORTH_EAST, NORTH_WEST, EAST, SOUTH, SOUTH_WEST, SOUTH_EAST, WEST, LINES, DIRECTIONS = 16 };
enum { PLAYING, CHECKMATE, INSUFFICIENT, STALEMATE, FIFTY_MOVES, REPETITION };
enum { KIND = 31, TARGETS = 19, MEMORY = 50 };

#define BYTES 0x0101010101010101ULL /* Also the a-file. */
#define THIRD_RANK 0xFF0000ULL
#define LIGHT 0x55AA55AA55AA55AAULL

/* One step along a line, or one jump. */
FUNCTION u64 step(u64 pieces, int direction) {
    const int files[] = {0, 1, -1, 1, 0, -1, 1, -1, 1, -1, 2, -2, -1, 1, -2, 2};
    const int ranks[] = {1, 1, 1, 0, -1, -1, -1, 0, 2, 2, 1, 1, -2, -2, -1, -1};
    int right = files[direction], offset = right + 8 * ranks[direction];
    u64 landing = BYTES * (u8)(right > 0 ? 0xFF << right : 0xFF >> -right);
    return (offset > 0 ? pieces << offset : pieces >> -offset) & landing;
}

/* The squares attacked along a line, the first blocker included. */
FUNCTION u64 slide(u64 pieces, u64 empty, int line) {
    u64 attacked = 0;
    for (pieces = step(pieces, line); pieces; pieces = step(pieces & empty, line)) attacked |= pieces;
    return attacked;
}

FUNCTION u64 sliders(const u64 *bits, int line) {
    return line % 4 == NORTH || line % 4 == EAST ? bits[STRAIGHT] : bits[DIAGONAL];
}

FUNCTION int in_sight_of_a_slider(const u64 *bits, u64 king, u64 empty) {
    u64 seen = 0;
    UNROLLED for (int line = 0; line < LINES; line++) seen |= slide(king, empty, line) & sliders(bits, line);
    return (seen & ~bits[MINE]) != 0;
}

FUNCTION int insufficient(const u64 *bits) {
    u64 minors = bits[KNIGHTS] | bits[DIAGONAL];
    int one_colour = !bits[KNIGHTS] && (!(minors & LIGHT) || !(minors & ~LIGHT));
    return !(bits[PAWNS] | bits[STRAIGHT]) && (!(minors & (minors - 1)) || one_colour);
}

/* Fill `targets` with the legal moves. Returns whether the mover is in check. */
FUNCTION int find_moves(const u64 *bits, u64 *targets) {
    u64 us = bits[MINE], them = bits[OCCUPIED] ^ us, empty = ~bits[OCCUPIED];
    u64 king = bits[KINGS] & us, pawns = bits[PAWNS] & us, their_pawns = bits[PAWNS] & them;

    u64 attacked = step(their_pawns, SOUTH_WEST) | step(their_pawns, SOUTH_EAST);
    u64 leapers = (step(king, NORTH_EAST) | step(king, NORTH_WEST)) & their_pawns; /* Those that give check. */
    u64 checkers = 0, remedies = 0, pinned = 0, pinned_along[4] = {0, 0, 0, 0};
    UNROLLED for (int line = 0; line < LINES; line++) {
        u64 theirs = sliders(bits, line) & them, ray = slide(king, empty, line);
        attacked |= slide(theirs, empty | king, line) | step(bits[KINGS] & them, line);
        attacked |= step(bits[KNIGHTS] & them, LINES + line);
        leapers |= step(king, LINES + line) & bits[KNIGHTS] & them;
        if (ray & theirs) {
            checkers |= ray & theirs;
            remedies |= ray;
        } else if (slide(ray & us, empty, line) & theirs) {
            pinned |= ray & us;
            pinned_along[line % 4] |= ray & us;
        }
    }
    checkers |= leapers;
    u64 allowed = ~us & (!checkers ? ~0ULL : checkers & (checkers - 1) ? 0 : remedies | leapers);

    UNROLLED for (int line = 0; line < LINES; line++) {
        u64 movers = sliders(bits, line) & us & (~pinned | pinned_along[line % 4]);
        targets[line] = (slide(movers, empty, line) & allowed) | (step(king, line) & ~(attacked | us));
        targets[LINES + line] = step(bits[KNIGHTS] & us & ~pinned, LINES + line) & allowed;
    }
    if ((bits[FLAGS] & 0x80) && !(bits[OCCUPIED] & 0x60) && !(attacked & 0x70)) targets[EAST] |= 0x40;
    if ((bits[FLAGS] & 0x01) && !(bits[OCCUPIED] & 0x0E) && !(attacked & 0x1C)) targets[WEST] |= 0x04;

    u64 promotions = 0, passant = bits[FLAGS] & empty, victim = step(passant, SOUTH);
    UNROLLED for (int line = NORTH; line <= NORTH_WEST; line++) {
        u64 moves = step(pawns & (~pinned | pinned_along[line]), line) & (line == NORTH ? empty : them);
        if (line == NORTH) moves |= step(moves & THIRD_RANK, NORTH) & empty;
        moves &= allowed;
        /* Taking en passant changes three squares, so the king's lines are traced again. */
        u64 capturer = line == NORTH ? 0 : step(passant, line + 4) & pawns;
        u64 emptied = (empty | capturer | victim) & ~passant;
        if (capturer && !(leapers & ~victim) && !in_sight_of_a_slider(bits, king, emptied)) moves |= passant;
        targets[line] |= moves;
        promotions |= moves >> 56 << 8 * line;
    }
    UNROLLED for (int board = DIRECTIONS; board < TARGETS; board++) targets[board] = promotions;
    return checkers != 0;
}

/* Whether a pawn's capture lands on the empty flagged square, which a slider may reach too. */
FUNCTION int takes_en_passant(const u64 *bits, const u64 *targets) {
    u64 pawns = bits[PAWNS] & bits[MINE];
    u64 captures = (step(pawns, NORTH_EAST) & targets[NORTH_EAST]) | (step(pawns, NORTH_WEST) & targets[NORTH_WEST]);
    return (captures & bits[FLAGS] & ~bits[OCCUPIED]) != 0;
}

FUNCTION u64 hash(const u64 *ranks, const u64 *salt) {
    u64 sum = 0;
    UNROLLED for (int rank = 0; rank < 8; rank++) {
        u64 x = ranks[rank] ^ salt[rank];
        UNROLLED for (int turn = 0; turn < 2; turn++) x = (x ^ (u64)((i64)x >> 32)) * 0xD6E8FEB86659FD93ULL;
        sum += x;
    }
    return sum;
}

/* The fields of `Boards`, in order. */
#define BOARDS(x)                                                                                       \
    i64 *__restrict x##ply, i64 *__restrict x##count, i64 *__restrict x##mark, i64 *__restrict x##ending, \
    u64 *__restrict x##squares, i64 *__restrict x##clock, u64 *__restrict x##seen,                        \
    u64 *__restrict x##seen_by_other, u64 *__restrict x##occupied, u64 *__restrict x##targets,            \
    i64 *__restrict x##totals
#define COPY(to, from, size) for (int i = 0; i < size; i++) to[size * row + i] = from[size * row + i]

/* The boards after `move` where `mask` is set, and as they were elsewhere. */
KERNEL play(i64 rows, BOARDS(old_), BOARDS(new_), const i64 *move, const u8 *mask, i64 claims, i64 moves,
            const u64 *keep, const u64 *put, const i64 *reversible, const u64 *salt) {
    EACH_ROW {
        if (!mask[row]) {
            COPY(new_ply, old_ply, 1);
            COPY(new_count, old_count, 1);
            COPY(new_mark, old_mark, 1);
            COPY(new_ending, old_ending, 1);
            COPY(new_squares, old_squares, 8);
            COPY(new_clock, old_clock, 1);
            COPY(new_seen, old_seen, MEMORY);
            COPY(new_seen_by_other, old_seen_by_other, MEMORY);
            COPY(new_occupied, old_occupied, 1);
            COPY(new_targets, old_targets, TARGETS);
            COPY(new_totals, old_totals, TARGETS);
            continue;
        }
        u64 index = (u64)move[row] >> 3;
        if (index >= (u64)moves) REFUSE;

        u64 ranks[8], bits[8] = {0, 0, 0, 0, 0, 0, 0, 0}, targets[TARGETS];
        UNROLLED for (int rank = 0; rank < 8; rank++) { /* As the other side sees them. */
            int mirrored = 7 - rank;
            u64 bytes = (old_squares[8 * row + mirrored] & keep[8 * index + mirrored]) | put[8 * index + mirrored];
            ranks[rank] = bytes ^= (bytes & BYTES << OCCUPIED) << 1;
            UNROLLED for (int bit = 0; bit < 8; bit++) /* The product gathers that bit of each byte at the top. */
                bits[bit] |= (bytes >> bit & BYTES) * 0x0102040810204080ULL >> 56 << 8 * rank;
        }
        int check = find_moves(bits, targets), total = 0, repeats = 0;
        if (!takes_en_passant(bits, targets)) ranks[5] &= ~(BYTES << FLAGS);
        UNROLLED for (int rank = 0; rank < 8; rank++) new_squares[8 * row + rank] = ranks[rank];
        UNROLLED for (int board = 0; board < TARGETS; board++) {
            new_targets[TARGETS * row + board] = targets[board];
            new_totals[TARGETS * row + board] = total += count_bits(targets[board]);
        }

        const u64 *earlier = old_seen_by_other + MEMORY * row;
        u64 key = new_seen[MEMORY * row] = hash(ranks, salt);
        for (int age = 0; age < MEMORY; age++) repeats += earlier[age] == key;
        for (int age = 1; age < MEMORY; age++) new_seen[MEMORY * row + age] = earlier[age - 1];
        COPY(new_seen_by_other, old_seen, MEMORY);

        i64 clock = new_clock[row] = (old_clock[row] + 1) * reversible[index];
        new_ply[row] = old_ply[row] + 1;
        new_count[row] = total;
        new_occupied[row] = bits[OCCUPIED];
        new_mark[row] = check + (check && !total);
        new_ending[row] = check && !total                ? CHECKMATE
                          : claims && insufficient(bits) ? INSUFFICIENT
                          : !total                       ? STALEMATE
                          : claims && clock >= 100       ? FIFTY_MOVES
                          : claims && repeats >= 2       ? REPETITION
                                                         : PLAYING;
    }
    FINISH;
}

/* The nearest of the `behind` pieces: the highest if the move rises, else the lowest. */
FUNCTION int nearest(u64 behind, i64 rises) {
    return !behind ? 0 : rises ? 63 - leading_zeros(behind) : trailing_zeros(behind);
}

/* Each row's moves from the rank `first` on, as far as `codes` [rows, width] has room. The rest is left as it is. */
KERNEL list(i64 rows, const i64 *ply, const i64 *count, const u8 *all_squares, const u64 *occupied,
            const u64 *all_targets, const i64 *first, i64 width, i64 *codes, const i64 *slot_target,
            const u64 *slot_behind, const i64 *slot_rises, const i64 *slot_key, const i64 *piece_key,
            const i64 *takes, const int *move_index) {
    EACH_ROW {
        const u8 *squares = all_squares + 64 * row;
        const u64 *targets = all_targets + TARGETS * row;
        if (first[row] >= count[row]) continue;
        u64 reached = 0, contested = 0;
        for (int board = 0; board < DIRECTIONS; board++) {
            contested |= reached & targets[board];
            reached |= targets[board];
        }
        i64 column = -first[row];
        for (int board = 0; board < TARGETS; board++) {
            for (u64 left = targets[board]; left && column < width; left &= left - 1, column++) {
                if (column < 0) continue;
                int slot = 64 * board + trailing_zeros(left), target = slot_target[slot];
                int origin = nearest(slot_behind[slot] & occupied[row], slot_rises[slot]), piece = squares[origin];
                i64 move = move_index[slot_key[slot] + piece_key[piece] + 64 * 3 * origin + takes[squares[target]]];

                u64 rivals = 0; /* Like pieces that can go there too, from which SAN must tell this one. */
                if (contested >> target & 1 && !(piece & (1 << PAWNS | 1 << KINGS))) {
                    for (int other = 0; other < DIRECTIONS; other++) {
                        if (other == board || !(targets[other] >> target & 1)) continue;
                        int arrival = 64 * other + target;
                        int square = nearest(slot_behind[arrival] & occupied[row], slot_rises[arrival]);
                        rivals |= (u64) !((squares[square] ^ piece) & KIND) << square;
                    }
                }
                int tell_rank = (rivals & BYTES << origin % 8) != 0;
                int tell_file = (tell_rank ? rivals & 0xFFULL << origin / 8 * 8 : rivals) != 0;
                codes[width * row + column] = 8 * move + 4 * tell_rank + 2 * tell_file + (ply[row] & 1);
            }
        }
    }
    FINISH;
}
