//! Which states are worth a check. It decides from digests alone, so the jobs' pace and the shard do not matter.

use std::collections::{HashSet, VecDeque};

use super::recording::State;

/// For each state that may be checked, so many may be built and found to be duplicates.
const DUPLICATES_PER_STATE: u64 = 8;
const FEWEST_DUPLICATES: u64 = 200;
/// A mount costs about as much as a state with a quick check. So one is put off for every two states, up to this
/// many, or one for every four if that is more. Where each check has to start a server, one is put off for each.
const EARLY_PUT_OFFS: u64 = 60;

/// A state, with what tells its marks and its base from another's.
pub struct Candidate {
    pub state: State,
    pub marks: u64,
    pub base: usize,
    /// Equal for states of one run that have the same writes and marks.
    pub writes: u128,
    /// It has been put off before.
    pub is_repeat: bool,
}

pub struct Selection<I> {
    candidates: I,
    /// How many there are in all.
    count: u64,
    most: u64,
    pub taken: u64,
    pub duplicates: u64,
    /// How many more states may be put off, each of which costs a mount.
    patience: u64,
    put_off: VecDeque<Candidate>,
    seen_writes: HashSet<u128>,
    seen_bytes: HashSet<(String, u64, usize)>,
    seen_files: HashSet<(u64, u64)>,
}

impl<I: Iterator<Item = Candidate>> Selection<I> {
    pub fn new(candidates: I, count: u64, most: u64, has_server: bool) -> Self {
        Selection {
            candidates,
            count,
            most,
            taken: 0,
            duplicates: 0,
            patience: match has_server {
                true => most,
                false => most.div_ceil(2).min(EARLY_PUT_OFFS).max(most / 4),
            },
            put_off: VecDeque::new(),
            seen_writes: HashSet::new(),
            seen_bytes: HashSet::new(),
            seen_files: HashSet::new(),
        }
    }

    /// The next to load, while so many that have been loaded are undecided. None may mean "not yet".
    pub fn next(&mut self, undecided: u64) -> Option<Candidate> {
        if self.taken + undecided >= self.most {
            return None;
        }
        let most_duplicates = FEWEST_DUPLICATES.max(DUPLICATES_PER_STATE.saturating_mul(self.most));
        while self.duplicates < most_duplicates
            && let Some(fresh) = self.candidates.next()
        {
            if self.seen_writes.insert(fresh.writes) {
                return Some(fresh);
            }
            self.duplicates += 1;
        }
        self.put_off.pop_front()
    }

    /// Whether no state before it had these bytes and marks.
    pub fn has_new_bytes(&mut self, candidate: &Candidate, digest: String) -> bool {
        let is_new = candidate.is_repeat
            || self
                .seen_bytes
                .insert((digest, candidate.marks, candidate.base));
        self.duplicates += u64::from(!is_new);
        is_new
    }

    /// Takes the state, with its place among those taken and whether its files are new, or puts it off.
    pub fn decide(
        &mut self,
        mut candidate: Candidate,
        files: Option<u64>,
    ) -> Option<(State, u64, bool)> {
        let is_new = files.is_none_or(|files| self.seen_files.insert((files, candidate.marks)));
        // With room for all, their order does not matter.
        if !is_new && !candidate.is_repeat && self.patience > 0 && self.count > self.most {
            self.patience -= 1;
            candidate.is_repeat = true;
            self.put_off.push_back(candidate);
            return None;
        }
        self.taken += 1;
        Some((candidate.state, self.taken - 1, is_new))
    }

    pub fn left_out(&self) -> u64 {
        self.count - self.taken - self.duplicates
    }
}
