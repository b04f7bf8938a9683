#include "gemm/pairing.h"

enum {
    MOST_SUM = 128,
    LANE_COLUMNS = 4,
    MOST_LANES = BV_WIDEST_PAIRED_STRIP / LANE_COLUMNS,
    /* Sets of four would leave too many light k behind, and the window could not move on. */
    HEFT_PER_PLACE = 2000,
    MOST_TRIES = 500, /* of one search, which is enough for all the sets of four of a window */
};

/* A weight for each of four columns, and what is true of each. */
typedef int16_t quartet __attribute__((vector_size(LANE_COLUMNS * sizeof(int16_t))));

/* Makes the sets of one lane, or of all of them at once, walking along k. A set starts with the
 * first k that is free, and takes the heaviest that fit, which saves the light ones for the sets
 * that need them. Of the window, k is at place k % BV_WINDOW. */
typedef struct matcher {
    int first_lane, lanes;
    quartet *left; /* [place][lanes]: what no set has taken yet */
    int64_t first_free;
    unsigned free; /* a bit for each place */
    int count, tries;
    uint8_t order[BV_WINDOW]; /* the free places, in the order in which sets try them */
    int64_t ranks[BV_WINDOW];
} matcher;

/* The sums of a set's weights of either sign. */
typedef struct load {
    quartet up, down;
} load;

static bool any(quartet x) { return (uint64_t)x != 0; }

/* Sets `after` to `before` with a place's weights added, as far as they fit, and says if they do.
 */
BV_INLINE bool add(const matcher *m, int lanes, const load *before, int place, load *after) {
    for (int lane = 0; lane < lanes; lane++) {
        const quartet weights = m->left[place * lanes + lane], positive = weights & (weights > 0);
        const load sum = {before[lane].up + positive, before[lane].down + positive - weights};
        if (any((sum.up > MOST_SUM) | (sum.down > MOST_SUM)))
            return false;
        after[lane] = sum;
    }
    return true;
}

static const load no_load[MOST_LANES];

/* Finds `wanted` more places for a set, among the `free` ones from order[from] on. With `rest`, all
 * the others but one must then fall into sets of that size. */
// NOLINTNEXTLINE(misc-no-recursion): no deeper than the window
static bool search(matcher *m, const load *set, unsigned free, int from, int wanted, int rest,
                   uint8_t *found) {
    if (wanted == 0 && (rest == 0 || (free & (free - 1)) == 0))
        return true;
    const bool starts = wanted == 0;
    if (starts) {
        set = no_load;
        from = 0;
        wanted = (int)bv_min(rest, __builtin_popcount(free));
    }
    load more[MOST_LANES];
    for (int i = from; i < m->count && m->tries > 0; i++) {
        const int place = m->order[i];
        if (!(free >> place & 1))
            continue;
        m->tries--;
        *found = (uint8_t)place;
        if ((m->lanes == 1 ? add(m, 1, set, place, more) : add(m, m->lanes, set, place, more)) &&
            search(m, more, free & ~(1U << place), i + 1, wanted - 1, rest, found + 1))
            return true;
        if (starts) /* the heaviest has to be in some set */
            break;
    }
    return false;
}

static void enter(matcher *m, int place, int64_t rank) {
    int i = m->count++;
    for (; i > 0 && m->ranks[m->order[i - 1]] < rank; i--)
        m->order[i] = m->order[i - 1];
    m->order[i] = (uint8_t)place;
    m->ranks[place] = rank;
    m->free |= 1U << place;
}

static void leave(matcher *m, int place) {
    int kept = 0;
    for (int i = 0; i < m->count; i++) {
        m->order[kept] = m->order[i];
        kept += m->order[i] != place;
    }
    m->count = kept;
    m->free &= ~(1U << place);
}

typedef struct strip_job {
    bv_pairing form;
    const int8_t *weights;
    int64_t columns, depth, window, loaded;
    bv_paired_step *step; /* and what it loads; both NULL while counting */
    int8_t *loads;
} strip_job;

static int column_of(bv_pairing form, int lane, int i) {
    return i * (form.width / LANE_COLUMNS) + lane;
}

static void rank(const strip_job *job, matcher *m, int64_t k) {
    const int place = (int)(k % BV_WINDOW);
    int64_t heft = 0;
    for (int lane = 0; lane < m->lanes; lane++)
        for (int i = 0; i < LANE_COLUMNS; i++)
            heft += m->left[place * m->lanes + lane][i] * m->left[place * m->lanes + lane][i];
    enter(m, place, heft - (job->form.pairs == 2 ? k * HEFT_PER_PLACE : 0));
}

static void load_k(const strip_job *job, matcher *m, int64_t k) {
    for (int lane = 0; lane < m->lanes; lane++)
        for (int i = 0; i < LANE_COLUMNS; i++) {
            const int n = column_of(job->form, m->first_lane + lane, i);
            m->left[k % BV_WINDOW * m->lanes + lane][i] =
                (int16_t)(n < job->columns ? job->weights[n * job->depth + k] : 0);
        }
    rank(job, m, k);
}

/* Makes as much of a place as fits member `member` of set 0 or 1 of the step. */
static void take(const strip_job *job, matcher *m, int place, int index, int member, load *set) {
    const int64_t pick = (place - job->window) & (BV_WINDOW - 1), byte = 2 * index + member % 2;
    int8_t *loads = job->loads ? job->loads + member / 2 * bv_pair_bytes(job->form) + byte : NULL;
    quartet remains = {0};
    for (int lane = 0; lane < m->lanes; lane++) {
        quartet *left = &m->left[place * m->lanes + lane];
        const quartet over = *left + set[lane].up - MOST_SUM,
                      under = *left - set[lane].down + MOST_SUM;
        const quartet part = *left - (over & (over > 0)) - (under & (under < 0));
        set[lane].up += part & (part > 0);
        set[lane].down -= part & (part < 0);
        remains |= *left -= part;
        for (int i = 0; loads && i < LANE_COLUMNS; i++)
            loads[4 * column_of(job->form, m->first_lane + lane, i)] = (int8_t)part[i];
    }
    if (loads && job->form.by_lane)
        loads[4 * (job->form.width + m->first_lane)] = (int8_t)pick;
    else if (loads)
        job->step->picks[byte] = (uint8_t)pick;
    leave(m, place);
    if (any(remains))
        rank(job, m, job->window + pick);
}

/* Slots that it leaves keep their weights of 0. */
static void make_set(const strip_job *job, matcher *m, int index) {
    const int size = 2 * job->form.pairs;
    load set[MOST_LANES];
    memset(set, 0, m->lanes * sizeof *set);
    take(job, m, (int)(m->first_free % BV_WINDOW), index, 0, set);

    /* In the last window, one split would cost a whole step. */
    uint8_t found[BV_WINDOW];
    int members = (int)bv_min(size - 1, m->count), rest = job->loaded == job->depth ? size : 0;
    for (m->tries = MOST_TRIES; !search(m, set, m->free, 0, members, rest, found);
         m->tries = MOST_TRIES) {
        members -= rest == 0;
        rest = 0;
    }
    for (int i = 1; i < size && m->count > 0; i++)
        take(job, m, i <= members ? found[i - 1] : m->order[0], index, i, set);
    while (m->first_free < job->loaded && !(m->free >> m->first_free % BV_WINDOW & 1))
        m->first_free++;
}

int64_t bv_pair_up(bv_pairing form, const int8_t *weights, int64_t columns, int64_t depth,
                   bv_paired_strip *strip) {
    const int lanes = form.width / LANE_COLUMNS, count = form.by_lane ? lanes : 1;
    quartet left[MOST_LANES * BV_WINDOW];
    matcher matchers[MOST_LANES];
    for (int i = 0; i < count; i++)
        matchers[i] =
            (matcher){.first_lane = i, .lanes = lanes / count, .left = left + i * BV_WINDOW};

    strip_job job = {.form = form, .weights = weights, .columns = columns, .depth = depth};
    int64_t steps = 0;
    for (int64_t first = 0; first < depth; steps++) {
        const int64_t loaded = job.loaded, step_bytes = form.pairs * bv_pair_bytes(form);
        job.window = bv_min(first, bv_round_up(depth, BV_WINDOW) - BV_WINDOW);
        job.loaded = bv_min(job.window + BV_WINDOW, depth);
        if (strip) {
            job.step = (bv_paired_step *)bv_paired_steps(strip) + steps;
            *job.step = (bv_paired_step){.window = (uint32_t)job.window};
            job.loads = memset(strip->loads + steps * step_bytes, 0, step_bytes);
        }
        first = depth;
        for (matcher *m = matchers; m < matchers + count; m++) {
            for (int64_t k = loaded; k < job.loaded; k++)
                load_k(&job, m, k);
            for (int index = 0; index < 2 && m->count > 0; index++)
                make_set(&job, m, index);
            first = bv_min(first, m->first_free);
        }
    }
    if (strip)
        strip->steps = steps;
    return steps;
}

void bv_unpack_paired(const bv_paired_strip *strip, int64_t columns, int64_t depth,
                      int8_t *weights) {
    const bv_pairing form = strip->form;
    memset(weights, 0, columns * depth);
    for (int64_t pair = 0; pair < strip->steps * form.pairs; pair++) {
        const bv_paired_step *step = bv_paired_steps(strip) + pair / form.pairs;
        const int8_t *loads = strip->loads + pair * bv_pair_bytes(form);
        for (int n = 0; n < columns; n++) {
            const int lane = n % (form.width / LANE_COLUMNS);
            const uint8_t *picks =
                form.by_lane ? (const uint8_t *)loads + 4 * (form.width + lane) : step->picks;
            for (int byte = 0; byte < 4; byte++) {
                int8_t *weight = &weights[n * depth + step->window + picks[byte]];
                *weight = (int8_t)(*weight + loads[4 * n + byte]);
            }
        }
    }
}
