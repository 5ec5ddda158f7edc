//! Copies a child session's stretches into its parent's ledger, since a child's work is its parent's too.

use super::{Circumstances, Measurer};
use crate::{
    error::Result,
    ledger::{self, LedgerRecord, Stretch},
    store::StoreAccess,
};

impl Measurer<'_> {
    /// The stretches of `child` that `own` records do not hold yet, as part of `turn`. There is always at least one.
    pub(super) fn stretches_of_child(
        &self,
        access: &StoreAccess,
        own: &[LedgerRecord],
        turn: u32,
        child: &str,
        waits: bool,
    ) -> Result<Vec<Stretch>> {
        let taken = own.iter().rev().find_map(|record| match record {
            LedgerRecord::Closed(Stretch { from_child: Some((name, taken)), .. })
                if name == child =>
            {
                Some(*taken)
            }
            _ => None,
        });
        let mut childs_ledger = self.store.ledger(child);
        childs_ledger.refresh()?;
        let records = &childs_ledger.records;
        // A stretch that was open last time was taken then, so its closing record is passed over.
        let is_start = |record: &LedgerRecord| {
            matches!(record, LedgerRecord::Opened(_) | LedgerRecord::Missed { .. })
        };
        let first = (taken.unwrap_or(0)..records.len()).find(|&at| is_start(&records[at]));

        let mut stretches = Vec::new();
        if let Some(first) = first {
            for in_force in ledger::in_force(records).iter().filter(|r| r.position >= first) {
                match in_force.record {
                    LedgerRecord::Closed(stretch) => stretches.push(stretch.clone()),
                    LedgerRecord::Missed { .. } => stretches.push(Stretch::missed(turn)),
                    _ => {}
                }
            }
            let circumstances = Circumstances { waits, ..Circumstances::default() };
            let measurer = Measurer { session: child, ..*self };
            stretches.extend(measurer.measure(access, records, &circumstances)?.stretches);
        }
        if stretches.is_empty() {
            stretches.push(Stretch::default());
        }
        for stretch in &mut stretches {
            (stretch.turn, stretch.from_child) = (turn, Some((child.into(), records.len())));
        }
        Ok(stretches)
    }
}
