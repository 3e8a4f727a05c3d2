// Around the experts' products: choosing experts, sharing out the misses, grouping uses, and the weighted sum.
//
// Defines: WIDTH (D), EXPERTS (E), USED (k), GUESSED, STREAMS (of the residual). `blocks/routing.rs` mirrors the structures.
#include "activations.cuh"
#include "jobs.cuh"
#include "landing.cuh"
#include "routing.cuh"
#include "streams.cuh"

// In RAM that both sides see. The card posts a ticket last, and the host answers with the same ticket last.
struct Mailbox {
    u32 posted, layer, uses, padding[29];
    u32 answered, padding_too[31];
    u32 experts[256], rows[256];  // for each use left to the cores, grouped by expert
};

struct ChooseParameters {
    const float* logits;
    u64* table;
    Vacancy* vacancies;    // null if all experts stay on the card
    const u8* link_share;  // for each number of missed experts, how many of them the link takes
    u32* chosen;
    float* weights;
    u32* on_cores;         // for each use, 0 or 1 + its place among the cores' outputs
    Job* jobs;
    Handshake* handshake;
    Mailbox* mailbox;
    float* mailbox_x;
    const float* input;
    const float* gains;    // null if the input is normed already
    const Board* board;    // null unless an earlier layer has guessed at this one
    Board* next_board;     // null unless this one guesses
    const float* next_logits;
    const u64* next_table;
    const u32* landed;     // the number of the last promises that have landed
    u64 landing;           // the first place
    const Screen* screen;
    u32 logits_stride, rows, layer, job_tokens;
    float epsilon;
    u32 place_bytes;
    ScreenRole screen_role;
    u32 padding;
};

// Tells the cores which experts to run, and gives them the normed rows that have a bit in `wanted`. The whole block calls this.
DEVICE void post_to_cores(const ChooseParameters& p, u32 core_uses, u32 wanted) {
    __shared__ float squares[8];
    const u32 ticket = p.handshake->last_ticket % 0x7fffffffu + 1;
    for (; wanted; wanted &= wanted - 1) {
        const u32 row = __ffs(wanted) - 1;
        constexpr int ROUNDS = (WIDTH + 1023) / 1024;
        Floats4 x[ROUNDS];
        float sum = 0;
#pragma unroll
        for (int i = 0; i < ROUNDS; i++) {
            u32 four = 256 * i + threadIdx.x;
            x[i] = four < WIDTH / 4 ? ((const Floats4*)(p.input + row * WIDTH))[four] : Floats4{};
            Floats4 gains = p.gains && four < WIDTH / 4 ? ((const Floats4*)p.gains)[four] : Floats4{{1, 1, 1, 1}};
#pragma unroll
            for (int j = 0; j < 4; j++) sum = fmaf(x[i].at[j], x[i].at[j], sum), x[i].at[j] *= gains.at[j];
        }
        sum = warp_sum(sum);
        if (threadIdx.x % 32 == 0) squares[threadIdx.x / 32] = sum;
        __syncthreads();
        sum = warp_sum<8>(squares[threadIdx.x % 8]);
        float factor = p.gains ? rsqrtf(sum / WIDTH + p.epsilon) : 1.0f;
#pragma unroll
        for (int i = 0; i < ROUNDS; i++) {
#pragma unroll
            for (int j = 0; j < 4; j++) x[i].at[j] *= factor;
            if (256 * i + threadIdx.x < WIDTH / 4) ((Floats4*)(p.mailbox_x + row * WIDTH))[256 * i + threadIdx.x] = x[i];
        }
        __syncthreads();
    }
    if (threadIdx.x == 0) {
        p.mailbox->layer = p.layer, p.mailbox->uses = core_uses;
        p.handshake->awaited = p.handshake->last_ticket = ticket;
        // After the barrier, this fence also orders the other threads' writes.
        __threadfence_system();
        *(volatile u32*)&p.mailbox->posted = ticket;
    }
}

// Beside the bits of the rows that are guessed to want an expert: the card has it.
constexpr u32 IS_HELD = 1 << 31;

// What an expert's first use, its leader, tells the others.
struct Seat {
    u8 first_job;
    u8 first_place;  // among the cores' outputs
    bool is_for_cores;
};

// The routing of a decode step, in one block.
extern "C" __global__ void __launch_bounds__(256) choose(const ChooseParameters p) {
    __shared__ u64 table[EXPERTS];
    __shared__ u32 rows_of[EXPERTS], chosen[256], by_warp[2][8], core_rows;
    __shared__ u32 next_rows_of[EXPERTS], guessed[256], row_misses[16];
    __shared__ Seat seats[EXPERTS];
    __shared__ Vacancies vacancies;
    __shared__ Promises promises;
    __shared__ u8 link_share[DECODE_USES + 1];
    const u32 use = threadIdx.x, uses = p.rows * USED, lane = use % 32;
    const bool screens = p.screen_role != SCREEN_NONE;
    constexpr int ROUNDS = (EXPERTS + 255) / 256;
    auto is_expert = [&](int round) { return 256 * (round + 1) <= EXPERTS || 256 * round + use < EXPERTS; };
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        if (is_expert(round)) rows_of[256 * round + use] = next_rows_of[256 * round + use] = 0;
    }
    if (use < 16) row_misses[use] = 0;
    if (use == 0) core_rows = 0;
    __syncthreads();

    // All loads start here, and none is awaited before the experts are picked. Those over the link are left to the last
    // warp, which seldom picks.
    u64 entries[ROUNDS], next_entries[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        entries[round] = is_expert(round) ? __ldcg(p.table + 256 * round + use) : 0;
        next_entries[round] = is_expert(round) && screens && p.next_board ? __ldcg(p.next_table + 256 * round + use) : IN_RAM;
    }
    const u8 own_share = use < uses ? p.link_share[use + 1] : 0;
    const Screen screen = screens ? *p.screen : Screen{};
    // Each warp has all rows' counts. The layer before has chosen long ago.
    RowMisses so_far = p.screen_role == SCREEN_GOES_ON && lane < p.rows ? load_misses(p.handshake->rows + lane) : RowMisses{};
    const Vacancy own_vacancy = Vacancies::own(p.vacancies);
    const Promise own_promise = Promises::own(p.board);
    await_earlier_kernels();
    const u32 landed = Promises::last_landed(p.board, p.landed);

    for (u32 item = use / 32; item < (p.next_board ? 2 : 1) * p.rows; item += 8) {
        const bool is_guess = item >= p.rows;
        const u32 row = is_guess ? item - p.rows : item;
        const u32 count = is_guess ? GUESSED : USED;
        const Pick pick = pick_experts((is_guess ? p.next_logits : p.logits) + row * p.logits_stride, count);
        if ((dropped_rows(screen, so_far) >> row & 1) || pick.rank >= count) continue;
        const u32 picked = row * count + pick.rank;
        if (is_guess) {
            *(volatile u32*)&p.next_board->guesses[picked] = 1 + pick.expert;
            if (screens && pick.rank < USED) guessed[row * USED + pick.rank] = pick.expert, atomicOr(&next_rows_of[pick.expert], 1u << row);
            continue;
        }
        p.chosen[picked] = chosen[picked] = pick.expert, p.weights[picked] = pick.weight;
        atomicOr(&rows_of[pick.expert], 1u << row);
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        if (is_expert(round)) table[256 * round + use] = entries[round];
        if (!(next_entries[round] & IN_RAM)) atomicOr(&next_rows_of[256 * round + use], IS_HELD);
    }
    if (use < uses) link_share[use + 1] = own_share;
    if (use == 0) link_share[0] = 0;
    u32 dropped = dropped_rows(screen, so_far);
    __syncthreads();

    const u32 earlier_rows = (1u << min(use / USED, 16u)) - 1;
    auto is_active = [&] { return use < uses && !(dropped >> use / USED & 1); };
    if (screens) {
        if (is_active()) {
            const bool misses = !p.board && (table[chosen[use]] & IN_RAM) && !(rows_of[chosen[use]] & earlier_rows);
            const bool will_miss = p.next_board && !(next_rows_of[guessed[use]] & (earlier_rows | IS_HELD));
            if (misses || will_miss) atomicAdd(&row_misses[use / USED], (u32)misses + will_miss);
        }
        __syncthreads();
        const u32 layers = !p.board + !!p.next_board;
        if (layers && lane < p.rows && !(dropped >> lane & 1)) so_far = so_far.after(row_misses[lane], layers, screen);
        dropped = dropped_rows(screen, so_far);
        if (use < p.rows) p.handshake->rows[use] = so_far;
        if (use == 0) p.handshake->dropped_rows = dropped;
    }

    const bool active = is_active();
    const u32 expert = active ? chosen[use] : 0, rows = rows_of[expert] & ~dropped;
    const u32 total = __popc(rows), earlier = __popc(rows & earlier_rows);
    const u64 entry = table[expert];
    const bool leads = active && earlier == 0, leads_miss = leads && (entry & IN_RAM);
    const u32 misses = __syncthreads_count(leads_miss);

    Seat seat = {(u8)use, 0, false};
    u32 listed = uses, heavy = 0, core_uses = 0, over_link = 0, promised_place = LANDING_PLACES;
    u64 keep_at = 0;
    bool awaits_copies = false;
    if (misses) {
        vacancies.list(own_vacancy, rows_of);
        if (p.board) {
            awaits_copies = promises.list(own_promise, landed);
            if (active && (entry & IN_RAM)) promised_place = promises.place_of(expert);
        }
        // Promised experts are counted in the high half, and other pinned ones in the low one.
        const bool is_promised = promised_place < LANDING_PLACES;
        const Prefix pinned = block_prefix(!leads_miss ? 0 : is_promised ? 1 << 16 : entry != IN_RAM, by_warp[0]);
        const u32 promised = pinned.total >> 16, order = is_promised ? pinned.before >> 16 : promised + (pinned.before & 0xffff);
        over_link = min(pinned.total & 0xffff, (u32)link_share[misses - promised]);
        seat.is_for_cores = leads_miss && (entry == IN_RAM || order >= promised + over_link);
        if (seat.is_for_cores) atomicOr(&core_rows, rows);
        if (leads_miss && !seat.is_for_cores) {
            atomicAdd(&p.handshake->link_uses, total);
            if (order < vacancies.count) keep_at = vacancies.take(order, expert, p.vacancies, p.table);
        }
    }
    if (misses || p.rows > 1) {
        // Ten bits each count the jobs of experts with several uses, those of the others, and the cores' uses.
        const u32 own = !leads ? 0 : seat.is_for_cores ? total << 20 : total == 1 ? 1 << 10 : (total + p.job_tokens - 1) / p.job_tokens;
        const Prefix counts = block_prefix(own, by_warp[1]);
        heavy = counts.total & 1023, listed = heavy + (counts.total >> 10 & 1023), core_uses = counts.total >> 20;
        const u32 first_job = total == 1 ? heavy + (counts.before >> 10 & 1023) : counts.before & 1023;
        if (leads) seats[expert] = {(u8)first_job, (u8)(counts.before >> 20), seat.is_for_cores};
        __syncthreads();
        if (active) seat = seats[expert];
    }

    if (p.next_board && use == 0) *(volatile u32*)&p.next_board->report = board_report(awaits_copies, core_uses, over_link, dropped);

    Job* own_job = nullptr;
    if (use < uses) {
        p.jobs[use].listed = listed, p.jobs[use].heavy = heavy;
        if (use >= listed) p.jobs[use].count = 0;
        if (!active) p.chosen[use] = NO_EXPERT, p.on_cores[use] = 0, p.weights[use] = 0;
    }
    if (active) {
        const u32 place = seat.first_place + earlier, within = earlier % p.job_tokens;
        p.on_cores[use] = seat.is_for_cores ? 1 + place : 0;
        if (seat.is_for_cores) {
            p.mailbox->experts[place] = expert, p.mailbox->rows[place] = use / USED;
        } else {
            Job& job = p.jobs[seat.first_job + earlier / p.job_tokens];
            job.uses[within] = use;
            if (within == 0) own_job = &job, job.count = min(p.job_tokens, total - earlier), job.keep_at = keep_at;
        }
    }
    if (core_uses) post_to_cores(p, core_uses, core_rows);
    else if (use == 0) p.handshake->awaited = 0;
    if (!own_job) return;

    const bool is_here = promised_place < LANDING_PLACES && (!awaits_copies || promises.await(promised_place, p.landed));
    own_job->address = is_here ? p.landing + (u64)promised_place * p.place_bytes : entry & ~IN_RAM;
    own_job->is_in_ram = !is_here && (entry & IN_RAM);
    if (leads && promised_place < LANDING_PLACES) atomicAdd(is_here ? &p.handshake->arrived : &p.handshake->overdue, 1u);
}

struct RouteParameters {
    const float* logits;
    u32* chosen;
    float* weights;
    u32 logits_stride, rows;
};

// The routing of a prompt: one warp a row.
extern "C" __global__ void __launch_bounds__(128) route(const RouteParameters p) {
    const u32 row = blockIdx.x * 4 + threadIdx.x / 32;
    if (row >= p.rows) return;
    const Pick pick = pick_experts(p.logits + (u64)row * p.logits_stride, USED);
    const u32 use = row * USED + pick.rank;
    if (pick.rank < USED) p.chosen[use] = pick.expert, p.weights[use] = pick.weight;
}

struct GroupParameters {
    const u32* chosen;
    const u64* table;  // experts that are IN_RAM get no batch
    u32* sorted;
    Batch* batches;
    u32 uses, batch_tokens, batch_places, padding;
};

// Sorts a chunk's uses by expert and cuts them into batches. The order within an expert changes no result.
extern "C" __global__ void __launch_bounds__(1024) group(const GroupParameters p) {
    __shared__ u32 counts[EXPERTS], cursors[EXPERTS], used_places, used_batches;
    for (u32 e = threadIdx.x; e < EXPERTS; e += blockDim.x) counts[e] = 0;
    if (threadIdx.x == 0) used_places = used_batches = 0;
    __syncthreads();
#pragma unroll 8
    for (u32 use = threadIdx.x; use < p.uses; use += blockDim.x) atomicAdd(&counts[p.chosen[use]], 1u);
    __syncthreads();
    for (u32 e = threadIdx.x; e < EXPERTS; e += blockDim.x) {
        u64 address = p.table[e];
        u32 count = counts[e], first = cursors[e] = atomicAdd(&used_places, count);
        u32 batches = address & IN_RAM ? 0 : (count + p.batch_tokens - 1) / p.batch_tokens;
        Batch* to = p.batches + atomicAdd(&used_batches, batches);
        for (u32 i = 0; i < batches; i++) to[i] = {address, first + i * p.batch_tokens, min(p.batch_tokens, count - i * p.batch_tokens)};
    }
    __syncthreads();
#pragma unroll 8
    for (u32 use = threadIdx.x; use < p.uses; use += blockDim.x) p.sorted[atomicAdd(&cursors[p.chosen[use]], 1u)] = use;
    for (u32 i = used_batches + threadIdx.x; i < p.batch_places; i += blockDim.x) p.batches[i] = {0, 0, 0};
}

struct CombineParameters {
    const float* outputs;       // a row for each use
    const float* core_outputs;
    const u32* on_cores;  // null in a prompt
    const float* weights;
    const float* shared_output; // null without a shared expert
    const float* shared_logit;
    const float* stream_weights;
    float* residual;
    Handshake* handshake;       // null in a prompt
    Mailbox* mailbox;
    const u8* ahead;            // the weights that are read next
    u64 ahead_bytes;
    u32 shared_logit_stride;
    float scale;
};

// The first block to come watches for all. Reads of one word cross the link in turn, and each waits behind any copy.
// The card's memory would be idle meanwhile, so the other warps bring the next weights into its cache.
DEVICE void await_cores(const CombineParameters& p, u32 ticket) {
    Handshake* handshake = p.handshake;
    if (threadIdx.x >= 32) {
        // A look at the answer is a trip to the cache, in which a multiprocessor asks for about a batch.
        constexpr u32 LINE = 128, FETCHERS = 96, BATCH = 8;
        const u32 own = (blockIdx.y * gridDim.x + blockIdx.x) * FETCHERS + threadIdx.x - 32, all = gridDim.x * gridDim.y * FETCHERS;
        for (u32 at = LINE * own; at < p.ahead_bytes && *(volatile u32*)&handshake->answered != ticket;) {
#pragma unroll
            for (u32 i = 0; i < BATCH; i++, at += LINE * all) {
                if (at < p.ahead_bytes) prefetch(p.ahead + at);
            }
        }
    } else if (threadIdx.x == 0) {
        const bool watches = atomicExch(&handshake->watched, ticket) != ticket;
        await_release(watches ? &p.mailbox->answered : &handshake->answered, ticket, handshake);
        if (watches) __threadfence(), *(volatile u32*)&handshake->answered = ticket;
    }
    __syncthreads();
}

// Adds the weighted sum of a row's experts, in rank order, to the residual. The routing is older than the kernel before.
extern "C" __global__ void __launch_bounds__(128) combine(const CombineParameters p) {
    const u32 row = blockIdx.x, col = 4 * (blockIdx.y * 128 + threadIdx.x);
    admit_next_kernel();
    const float* sources[USED];
    float weights[USED];
#pragma unroll
    for (int rank = 0; rank < USED; rank++) {
        u32 use = row * USED + rank, place = p.on_cores ? __ldcg(p.on_cores + use) : 0;
        sources[rank] = place ? p.core_outputs + (u64)(place - 1) * WIDTH : p.outputs + (u64)use * WIDTH;
        weights[rank] = __ldcg(p.weights + use);
    }
    u32 ticket = p.handshake ? __ldcg(&p.handshake->awaited) : 0;
    if (ticket) await_cores(p, ticket);
    await_earlier_kernels();
    if (col >= WIDTH) return;

    Floats4* to = (Floats4*)(p.residual + (u64)row * (STREAMS * WIDTH) + col);
    Floats4 outputs[USED], streams[STREAMS], sum = {};
    float scales[STREAMS];
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) {
        streams[stream] = to[stream * (WIDTH / 4)];
        scales[stream] = STREAMS > 1 ? p.scale * p.stream_weights[row * MOST_STREAMS + stream] : p.scale;
    }
#pragma unroll
    for (int rank = 0; rank < USED; rank++) {
        // The outputs of a dropped row, and a prompt's that the cores make, hold anything.
        outputs[rank] = {};
        if (weights[rank] != 0) outputs[rank] = *(const Floats4*)(sources[rank] + col);
    }
    Floats4 shared = p.shared_output ? *(const Floats4*)(p.shared_output + (u64)row * WIDTH + col) : Floats4{};
    float shared_weight = p.shared_output ? sigmoid(p.shared_logit[(u64)row * p.shared_logit_stride]) : 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
#pragma unroll
        for (int rank = 0; rank < USED; rank++) sum.at[i] = fmaf(weights[rank], outputs[rank].at[i], sum.at[i]);
        sum.at[i] = fmaf(shared_weight, shared.at[i], sum.at[i]);
    }
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) {
#pragma unroll
        for (int i = 0; i < 4; i++) streams[stream].at[i] = fmaf(scales[stream], sum.at[i], streams[stream].at[i]);
        to[stream * (WIDTH / 4)] = streams[stream];
    }
}
