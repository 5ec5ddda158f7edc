//! No bytes make a wire's decoder panic, and how they are split makes no difference.
#![no_main]

use moorline_backend_http::{Provider, fuzzing::decode};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for provider in [Provider::Chat, Provider::OpenAi, Provider::Anthropic] {
        assert_eq!(
            decode(provider, bytes, usize::MAX),
            decode(provider, bytes, 1 + bytes.len() % 13)
        );
    }
});
