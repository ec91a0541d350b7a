//! The fuzz targets' properties, on seeded mutations of their seeds.

use std::{fs, panic, path::Path};

use watchgate_server::fuzzing;

const ROUNDS: usize = 20_000;

fn mutate(input: &mut Vec<u8>, donor: &[u8], rng: &mut fastrand::Rng) {
    let (at, from) = (rng.usize(..=input.len()), rng.usize(..donor.len()));
    let inserted = match rng.u8(..4) {
        0 => Vec::new(),
        1 => vec![rng.u8(..)],
        _ => donor[from..donor.len().min(from + rng.usize(1..12))].to_vec(),
    };
    input.splice(at..input.len().min(at + rng.usize(..4)), inserted);
}

fn check(target: &str, property: fn(&[u8])) {
    let files =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(target)).unwrap();
    let mut seeds: Vec<_> = files.map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
    seeds.sort();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..ROUNDS {
        let mut input = rng.choice(&seeds).unwrap().clone();
        for _ in 0..rng.u8(..4) {
            mutate(&mut input, rng.choice(&seeds).unwrap(), &mut rng);
        }
        assert!(panic::catch_unwind(|| property(&input)).is_ok(), "{}", input.escape_ascii());
    }
}

macro_rules! targets {
    ($($target:ident),*) => {$(
        #[test]
        fn $target() {
            check(stringify!($target), fuzzing::$target);
        }
    )*};
}

targets!(
    selectors,
    cursors,
    kube_requests,
    resource_names,
    upstream_framing,
    object_scanning,
    protobuf_scanning,
    paths,
    filters
);
