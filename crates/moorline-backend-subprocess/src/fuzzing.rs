//! For fuzz targets. Not part of the stable API.

use moorline_backend::SessionSpec;

use crate::{
    dialect::{Outbox, Protocol},
    dialects,
    lines::Lines,
    policy::Policy,
    sequencer::{DriverAction, Sequencer},
};

/// Feeds `bytes` to each dialect as an agent's output, `chunk` bytes at a time, and describes the outcome.
/// It must never panic, and the outcome must not depend on `chunk`.
pub fn decode(bytes: &[u8], chunk: usize) -> String {
    dialects::protocols().into_iter().map(|protocol| play(protocol, bytes, chunk.max(1))).collect()
}

fn play(mut protocol: Box<dyn Protocol>, bytes: &[u8], chunk: usize) -> String {
    let spec = SessionSpec::new("fuzz", "/");
    let policy = Policy { capability: spec.capability, approval: spec.approval, shell: true };
    let Ok(mut sequencer) = Sequencer::new("fuzz", &spec, policy) else { return String::new() };
    let (mut lines, mut outbox) = (Lines::default(), Outbox::default());
    sequencer.open_turn("go".into());
    protocol.open(&mut outbox);
    protocol.prompt(&"go".into(), &mut outbox);
    for piece in bytes.chunks(chunk).chain([&b"\n"[..]]) {
        lines.buffer.extend(piece);
        while let Some(line) = lines.next() {
            protocol.receive(&line, &mut outbox);
        }
    }
    protocol.exited(Some(0), "", &mut outbox);
    let mut error = None;
    for report in outbox.reports {
        match sequencer.apply(report) {
            Ok(Some(DriverAction::Judge { call, ticket })) => {
                sequencer.rule(call, Default::default(), ticket);
            }
            Ok(_) => {}
            Err(first) => {
                error = Some(first);
                break;
            }
        }
    }
    format!("{:?} {error:?}\n", sequencer.events)
}

#[test]
fn damaged_recordings_never_panic_and_chunks_do_not_matter() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
    let files: Vec<_> = std::fs::read_dir(folder).unwrap().collect();
    assert_eq!(files.len(), 4);
    for file in files {
        let bytes = std::fs::read(file.unwrap().path()).unwrap();
        for place in (0..bytes.len()).step_by(bytes.len() / 40) {
            let mut damaged = bytes.clone();
            damaged[place] = b"\\\"\n9\xff"[place % 5];
            assert_eq!(decode(&damaged, 61), decode(&damaged, usize::MAX));
        }
    }
}
