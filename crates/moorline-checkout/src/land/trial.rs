//! A folder that holds exactly what a plan would land, for a check to run in.

use std::sync::atomic::Ordering;

use super::Plan;
use crate::{
    Checkout, Origin, Stay,
    create::SplitSnapshot,
    error::{Result, refused},
};

/// A checkout that is deleted when this is dropped, which blocks.
#[derive(Debug)]
pub struct Trial {
    /// Dropped first, since a folder in use is not deleted.
    stay: Stay,
    _discard: Discard,
}

#[derive(Debug)]
struct Discard(Checkout);

impl Trial {
    /// Its folder.
    pub fn stay(&self) -> &Stay {
        &self.stay
    }
}

impl Drop for Discard {
    fn drop(&mut self) {
        if let Err(error) = self.0.discard() {
            tracing::warn!(%error, "a check's folder stays until the next collection");
        }
    }
}

impl Plan {
    /// Makes a folder with the merged files. Nothing that happens in it lands.
    ///
    /// # Errors
    /// [`Refused`](crate::CheckoutError::Refused) if an earlier trial of this checkout is still in use. Otherwise as
    /// [`Checkouts::create`](crate::Checkouts::create).
    pub fn trial(&self) -> Result<Trial> {
        self.was_tried.store(true, Ordering::Relaxed);
        let checkouts = &self.checkout.checkouts;
        let mut origin = Origin::new(self.top().join(self.checkout.prefix()));
        origin.whole = Some(match (&self.branch, &self.files) {
            (None, Some((_, files))) => SplitSnapshot::of(&self.trees, files.to)?.tree,
            (branch, _) => {
                self.destination_tree(branch.as_ref().map_or(&[], |branch| &branch.changes))?
            }
        });
        if let Some(parent) = self.branch.as_ref().and_then(|branch| branch.parent) {
            origin = origin.at(parent.to_string());
        }
        let (name, _hold) = (format!("check of {}", self.checkout.name()), checkouts.hold()?);
        // A crash may have left an earlier one.
        if let Some(earlier) = checkouts.open(&name)?
            && !earlier.discard()?
        {
            return refused("an earlier check of these changes is still running");
        }
        let discard = Discard(checkouts.create(&name, origin)?);
        Ok(Trial { stay: discard.0.enter()?, _discard: discard })
    }
}
