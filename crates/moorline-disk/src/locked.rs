//! A file's lock that ends when its holder lets go.

use std::fs::File;

/// Unlocks the file when dropped. Closing it is not enough: a child that any thread has forked shares the descriptor until
/// it runs its program, and would keep the lock for that moment.
#[derive(Debug)]
pub struct Locked(pub File);

impl Drop for Locked {
    fn drop(&mut self) {
        if let Err(error) = self.0.unlock() {
            tracing::debug!(%error, "cannot unlock a file; closing it will");
        }
    }
}

#[test]
fn a_lock_ends_although_its_descriptor_is_still_shared() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (held, other) = (Locked(file.reopen().unwrap()), file.reopen().unwrap());
    held.0.lock().unwrap();
    let _as_a_child_has_it = held.0.try_clone().unwrap();
    assert!(other.try_lock().is_err());
    drop(held);
    other.try_lock().unwrap();
}
