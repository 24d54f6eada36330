//! Fills a large new table piece by piece, before it has any rule or hook.
//!
//! In one transaction half a million elements hold a core for a second, and the request alone takes
//! 25 MiB. No packet sees a table without hooks, so the rules still take effect all at once.

use anyhow::Result;

use super::edit::{Edit, Edits};
use super::layout::TABLE;
use super::wire::{NftSocket, Transaction};
use crate::net::Family;
use crate::plan::Plan;

/// A plan with fewer slots is written in one transaction.
const MIN_SLOTS: usize = 20_000;
/// The kernel takes some 30 ms over this much.
const PIECE_BYTES: usize = 1 << 20;

/// Commits the edits that no packet can notice, and keeps the others for the last transaction.
pub(super) struct Staging {
    socket: NftSocket,
    /// Those that have no table yet. Empty for a small plan.
    families: Vec<Family>,
    piece: Transaction,
    last: Transaction,
    /// The count of committed pieces, or the first failure.
    commits: Result<u32>,
}

impl Staging {
    pub(super) fn open(plan: &Plan) -> Result<Staging> {
        let (mut socket, mut families) = (NftSocket::open()?, Vec::new());
        if plan.routes.values().map(|route| route.backends().count()).sum::<usize>() >= MIN_SLOTS {
            for &family in plan.families.keys() {
                families.extend((!socket.has_table(family, TABLE)?).then_some(family));
            }
        }
        let (piece, last) = (Transaction::on(TABLE), Transaction::on(TABLE));
        Ok(Staging { socket, families, piece, last, commits: Ok(0) })
    }

    /// Returns the number of commits so far, and the transaction that completes the tables.
    pub(super) fn finish(&mut self) -> Result<(u32, Transaction)> {
        self.commit_piece();
        let commits = std::mem::replace(&mut self.commits, Ok(0))?;
        Ok((commits, std::mem::replace(&mut self.last, Transaction::on(TABLE))))
    }

    /// After a failure, leaves the kernel as a single transaction would have. A table that stays
    /// does no harm, and the next write completes it.
    pub(super) fn abandon(mut self) {
        for family in self.families {
            let mut transaction = Transaction::on(TABLE);
            transaction.push(family, Edit::DeleteTable);
            let _ = self.socket.commit(transaction);
        }
    }

    fn commit_piece(&mut self) {
        let piece = std::mem::replace(&mut self.piece, Transaction::on(TABLE));
        if let (Ok(commits), false) = (&self.commits, piece.is_empty()) {
            self.commits = self.socket.commit(piece).map(|()| commits + 1);
        }
    }
}

impl Edits for Staging {
    fn push(&mut self, family: Family, edit: Edit<'_>) {
        let is_inert = match edit {
            Edit::AddTable | Edit::AddSet(_) | Edit::AddElements(..) => true,
            Edit::AddChain(chain) => chain.hook.is_none(),
            _ => false,
        };
        if !(is_inert && self.families.contains(&family)) {
            return self.last.push(family, edit);
        }
        self.piece.push(family, edit);
        if self.piece.size() >= PIECE_BYTES {
            self.commit_piece();
        }
    }
}
