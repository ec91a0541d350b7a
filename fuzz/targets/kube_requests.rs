#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| watchgate_server::fuzzing::kube_requests(input));
