//! Gives each task that is at work ten ports of its own, so that their servers do not collide.

use std::net::{Ipv4Addr, TcpListener};

use moorline_checkpoint::trees::Id;
use moorline_disk::Locked;

use crate::{
    Checkouts, disk,
    error::{Result, refused},
};

const FIRST: u16 = 10_000;
const BLOCK: u16 = 10;
/// Up to where Linux starts to hand out ports of its own.
const BLOCKS: u16 = (32_768 - FIRST) / BLOCK;

/// Ten ports in a row that no other holder has, in any process, until this is dropped.
#[derive(Debug)]
pub struct Ports {
    first: u16,
    _lock: Locked,
}

impl Ports {
    /// The lowest of them.
    pub fn first(&self) -> u16 {
        self.first
    }
}

impl Checkouts {
    /// Finds ports on which nothing listens. A task gets the same ones each time, unless they have been taken.
    ///
    /// # Errors
    /// [`Refused`](crate::CheckoutError::Refused) if every block of ten is in use, and [`Io`](crate::CheckoutError::Io)
    /// if a lock file cannot be made.
    pub fn ports(&self, task: &str) -> Result<Ports> {
        let (folder, name) = (self.root()?.join("ports"), Id::of(task.as_bytes()));
        let own = u16::from_le_bytes([name.as_bytes()[0], name.as_bytes()[1]]) % BLOCKS;
        for first in (own..BLOCKS).chain(0..own).map(|block| FIRST + block * BLOCK) {
            let Some(_lock) = disk::try_lock(&folder.join(first.to_string()))? else { continue };
            let is_taken = |port| {
                let bound = TcpListener::bind((Ipv4Addr::LOCALHOST, port));
                bound.is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse)
            };
            if !(first..first + BLOCK).any(is_taken) {
                return Ok(Ports { first, _lock });
            }
        }
        refused(format_args!("all {BLOCKS} blocks of ports are in use"))
    }
}
