//! Sparse attention over a card's pages in RAM. Each task takes a segment of the blocks for one KV head.

use esker_device::{KvType, PageBlocks};

use crate::Workers;
use crate::kernels::attention::{Keys, absorb, finish, start, state_len};
use crate::kernels::{kv, vector};
use crate::memory::{Grid, grown};

/// `Cores::attend`. `states` grows to the largest call.
pub fn attend(workers: &Workers, blocks: &PageBlocks, states: &mut Vec<f32>, [means, log_weights]: [&mut [f32]; 2]) {
    let &PageBlocks { token, kv_heads, block_tokens, count, .. } = blocks;
    let (level, size, heads) = (workers.level, token.head_size, log_weights.len());
    let (group, most_segments) = (heads / kv_heads, (workers.threads() / kv_heads).max(1));
    let segment_blocks = count.div_ceil(most_segments);
    let (segments, states) = (count.div_ceil(segment_blocks), grown(states, most_segments, heads * state_len(size)));
    workers.tasks(kv_heads * segments, |task, local| {
        let (kv_head, segment) = (task % kv_heads, task / kv_heads);
        let queries = &mut local.floats[..group * size];
        queries.fill(0.0);
        vector::add_halves(level, queries, blocks.scale, &blocks.queries[2 * kv_head * group * size..]);
        let own = states.columns(kv_head * group * state_len(size), group * state_len(size));
        // SAFETY: this part of the states is this task's alone.
        let own = unsafe { own.write(segment) };
        own.chunks_exact_mut(state_len(size)).for_each(|state| start(state, size));

        let numbers = segment * segment_blocks..count.min((segment + 1) * segment_blocks);
        let (count, token_bytes, is_packed) = (numbers.len() * block_tokens, token.bytes(), token.kv != KvType::F16);
        let tokens = numbers.flat_map(|number| (blocks.tokens)(number, kv_head).chunks(token_bytes));
        let rows = tokens.map(|own| own.split_at(if is_packed { token_bytes } else { token_bytes / 2 }).into());
        let unpack = |[packed, _]: [&[u8]; 2], halves: &mut [u8]| kv::unpack_from_card(level, token, packed, halves);
        let keys = Keys { size, count, rows, unpack: is_packed.then_some(unpack) };
        absorb(level, keys, queries, own, &|_| count, local.unpacked);
    });
    let log_weights = Grid::new(log_weights, 1);
    workers.each_row(means, size, |head, mean| {
        let states = states.columns(head * state_len(size), state_len(size));
        // SAFETY: the states are only read here, and each head goes to one call.
        unsafe { log_weights.write(head)[0] = finish(level, (0..segments).map(|segment| states.read(segment)), mean) };
    });
}

#[cfg(test)]
mod tests {
    use esker_device::{CardToken, Cores};
    use esker_quant::{Format, Random};

    use super::*;
    use crate::Isa;
    use crate::simd::Level;

    fn halves(values: &[f32]) -> Vec<u8> {
        let mut bytes = vec![0; 2 * values.len()];
        esker_quant::encode(Format::F16, values, &mut bytes);
        bytes
    }

    /// Any bytes are codes, so only the scales need care.
    fn random_token(token: CardToken, random: &mut Random) -> Vec<u8> {
        let (code_bytes, halves) = match token.kv {
            KvType::F16 => (0, halves(&random.values(2 * token.head_size, 1.0))),
            KvType::Int8 => (2 * token.head_size, halves(&random.values(token.head_size / 16, 0.01))),
            KvType::Q4_0 => (token.head_size, halves(&random.values(token.head_size / 16, 0.2))),
        };
        let mut bytes = Vec::from_iter((0..code_bytes).map(|_| random.below(256) as u8).chain(halves));
        bytes.resize(token.bytes(), 0);
        bytes
    }

    #[test]
    fn blocks_give_what_plain_arithmetic_does() {
        let mut random = Random::new(1);
        let shapes = [(24, 2, 256, 45), (7, 1, 64, 1), (8, 4, 128, 10)];
        for (kv, (heads, kv_heads, head_size, count)) in
            KvType::ALL.into_iter().flat_map(|kv| shapes.map(|it| (kv, it)))
        {
            let token = CardToken { kv, head_size };
            let pages = Vec::from_iter((0..4 * count * kv_heads).flat_map(|_| random_token(token, &mut random)));
            let tokens =
                |block, kv_head| &pages[4 * token.bytes() * (block * kv_heads + kv_head)..][..4 * token.bytes()];
            let queries = &halves(&random.values(heads * head_size, 1.0));
            let blocks = PageBlocks { token, kv_heads, block_tokens: 4, count, tokens: &tokens, queries, scale: 0.1 };
            let mut expected = [vec![0.0; heads * head_size], vec![0.0; heads]];
            let [means, log_weights] = &mut expected;
            blocks.attend_plainly(means, log_weights);
            for (level, threads) in Level::all().into_iter().zip([1, 2, 3].into_iter().cycle()) {
                let [mut means, mut log_weights] = expected.each_ref().map(|it| vec![f32::NAN; it.len()]);
                Workers::at_level(Some(threads), Isa::Portable, level).unwrap().attend(
                    &blocks,
                    &mut means,
                    &mut log_weights,
                );
                let mut pairs = means.iter().chain(&log_weights).zip(expected.iter().flatten());
                // Quantised values pass through F16, as on the card.
                let most = if kv == KvType::F16 { 1e-5 } else { 3e-3 };
                assert!(pairs.all(|(found, expected)| (found - expected).abs() < most), "{level:?} {kv} {heads} heads");
            }
        }
    }
}
