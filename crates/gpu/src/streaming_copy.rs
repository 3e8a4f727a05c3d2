//! A copy for bytes that no core will read soon: on their way to the link, or from it into storage.

/// Writes `out` round the processor's caches. Its old lines are then not read first, and the link finds the new ones in
/// RAM, where it would otherwise have to ask a core for each.
#[cfg(target_arch = "x86_64")]
pub fn copy_for_link(out: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _MM_HINT_T1, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128};

    const LINE: usize = 64;
    const AHEAD: usize = 4096;

    assert_eq!(out.len(), from.len());
    let first = out.as_ptr().align_offset(LINE).min(out.len());
    let ((head, rest), (from_head, from_rest)) = (out.split_at_mut(first), from.split_at(first));
    let ((lines, tail), (from_lines, from_tail)) = (rest.as_chunks_mut::<LINE>(), from_rest.as_chunks::<LINE>());
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    // SAFETY: every x86-64 processor has these instructions, `lines` are aligned, and a prefetch never faults. The
    // fence orders the stores before any other use of `out`.
    unsafe {
        for (line, from) in lines.iter_mut().zip(from_lines) {
            _mm_prefetch::<_MM_HINT_T1>(from.as_ptr().wrapping_add(AHEAD).cast());
            let (line, from) = (line.as_mut_ptr().cast::<__m128i>(), from.as_ptr().cast::<__m128i>());
            (0..LINE / size_of::<__m128i>())
                .for_each(|part| _mm_stream_si128(line.add(part), _mm_loadu_si128(from.add(part))));
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn copy_for_link(out: &mut [u8], from: &[u8]) {
    out.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_copies_its_bytes_and_no_others_at_any_alignment() {
        let from = Vec::from_iter((1..=255).cycle().take(400));
        for (start, length) in (0..64).flat_map(|start| [0, 1, 63, 64, 65, 300].map(|length| (start, length))) {
            let (mut out, mut expected) = ([0; 400], [0; 400]);
            copy_for_link(&mut out[start..][..length], &from[3..][..length]);
            expected[start..][..length].copy_from_slice(&from[3..][..length]);
            assert_eq!(out, expected);
        }
    }
}
