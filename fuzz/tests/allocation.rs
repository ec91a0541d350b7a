//! The `requests` target on seeded input. It is alone in its process, whose allocations it counts.

use watchgate_server::fuzzing::METHODS;

/// A well-formed message of short strings, numbers and nested messages, with the API's field numbers.
fn message(depth: u8, rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut out = Vec::new();
    for _ in 0..rng.u8(..4) {
        let content = match rng.u8(..4) {
            0 if depth > 0 => message(depth - 1, rng),
            1 => Vec::new(),
            _ => rng.choice(["a", "ns", "a.b", "a in (b)", "true", "/"]).unwrap().into(),
        };
        let number = rng.choice([1, 2, 3, 3, 4, 5, 6, 7, 8, 10, 10, 12]).unwrap();
        prost::encoding::bytes::encode(number, &content, &mut out);
    }
    out
}

#[test]
fn no_request_costs_more_than_a_multiple_of_its_size() {
    // Empty items, and empty paths at each depth.
    let dense: [&[u8]; 5] =
        [b"\0\x22\0", b"\x01\x52\0", b"\x02\x52\0", b"\x04\x52\0", b"\x04\x12\x02\x52\0"];
    let mut rng = fastrand::Rng::with_seed(1);
    for method in 0..METHODS.len() as u8 {
        for (shape, power) in dense.iter().flat_map(|shape| [(shape, 15), (shape, 18)]) {
            watchgate_fuzz::requests(&[&[method, power], *shape].concat());
        }
        for _ in 0..150 {
            let (mut item, content) = (Vec::new(), message(2, &mut rng));
            prost::encoding::bytes::encode(rng.choice([1, 2, 4]).unwrap(), &content, &mut item);
            let (field, piece) = if rng.bool() { (0, item) } else { (rng.u8(..), content) };
            watchgate_fuzz::requests(&[&[method, rng.u8(..13), field], &*piece].concat());
        }
    }
}
