//! No output of an agent makes its dialect panic, and how it is split makes no difference.
#![no_main]

use moorline_backend_subprocess::fuzzing::decode;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert_eq!(decode(bytes, usize::MAX), decode(bytes, 1 + bytes.len() % 13));
});
