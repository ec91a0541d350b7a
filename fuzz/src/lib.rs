//! The property that needs a counting allocator: what a request costs is bounded by its size.

use peak_alloc::PeakAlloc;
use watchgate_server::fuzzing::{METHODS, Rpcs};

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

/// An empty item takes two bytes, and its rejection takes 21 in the acknowledgement alone.
const BYTES_PER_BYTE: usize = 48;
/// Mostly for one query's `fields`, and the details of an acknowledgement.
const FIXED_BYTES: usize = 3 << 20;
const MAX_REQUEST_BYTES: usize = 4 << 20;

thread_local! {
    static RPCS: Rpcs = Rpcs::start();
}

/// The input is a method, a power of two, a field number, and a piece of a message. The request
/// repeats the piece that often, inside that field unless it is 0.
pub fn requests(input: &[u8]) {
    let [method, power, field, piece @ ..] = input else { return };
    let times = (1 << (power % 22)).min((MAX_REQUEST_BYTES - 8) / piece.len().max(1));
    let (content, mut message) = (piece.repeat(times), Vec::new());
    match u32::from(field % 5) {
        0 => message = content,
        field => prost::encoding::bytes::encode(field, &content, &mut message),
    }
    let method = METHODS[usize::from(*method) % METHODS.len()];
    let (size, length) = (message.len(), (message.len() as u32).to_be_bytes());
    let body = [&[0][..], &length, &message].concat();
    RPCS.with(|rpcs| {
        ALLOCATOR.reset_peak_usage();
        let before = ALLOCATOR.current_usage();
        rpcs.call(method, body);
        let cost = ALLOCATOR.peak_usage().saturating_sub(before);
        // No request has more than 120,000 items, so a large one costs less per byte.
        let bound = FIXED_BYTES + (BYTES_PER_BYTE * size).min(4 * size + (24 << 20));
        assert!(cost <= bound, "{method} took {cost} bytes for a request of {size}");
    });
}
