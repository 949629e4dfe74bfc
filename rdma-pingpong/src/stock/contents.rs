//! What the messages hold, and what `-c` can know of them.
//!
//! Every server echoes: the stock ones because one buffer serves both directions. So a client knows
//! each reply. A server tells by the first message which of two kinds of client it has: ours with
//! `-c` sends a new pattern each round, and any other repeats the stock filler.

use crate::pattern::{self, PAGE};

const FILLER: u8 = 0x7b;

pub(super) enum Contents {
    Unchecked,
    /// A server's, until the first message.
    Undecided,
    Pattern,
    /// The first byte of each page, which a stock client zeroes only with `-c`, and by its own page size.
    Filler(Vec<u8>),
}

impl Contents {
    /// Makes `message`, which is the last reply if there was one, the client's next.
    #[inline]
    pub(super) fn prepare(&self, message: &mut [u8], round: u32) {
        if let Self::Pattern = self {
            pattern::fill(message, round);
        } else if round == 0 {
            message.fill(FILLER);
            message.iter_mut().step_by(PAGE).for_each(|first| *first = 0);
        }
    }

    #[inline]
    pub(super) fn check(&mut self, message: &[u8], round: u32) -> Result<(), String> {
        match self {
            Self::Unchecked => Ok(()),
            Self::Pattern => pattern::check(message, round),
            Self::Filler(firsts) => {
                pattern::compare(message, |at| if at % PAGE == 0 { firsts[at / PAGE] } else { FILLER })
            }
            Self::Undecided => {
                let firsts = message.iter().step_by(PAGE).map(|&first| if first == 0 { 0 } else { FILLER });
                let filler = message.get(1).is_none_or(|&second| second == FILLER);
                *self = if filler { Self::Filler(firsts.collect()) } else { Self::Pattern };
                self.check(message, round)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fuzz;

    #[test]
    fn a_server_finds_any_flipped_bit_from_either_kind_of_client() {
        fuzz(|random| {
            let client = if random.bool() { Contents::Pattern } else { Contents::Unchecked };
            let mut message = vec![0; 1 + (random.usize(..3 * PAGE) >> random.u32(..14))];
            let (mut server, last) = (Contents::Undecided, random.u32(..3));
            for round in 0..last {
                client.prepare(&mut message, round);
                server.check(&message, round).unwrap();
            }
            client.prepare(&mut message, last);
            let at = random.usize(..message.len());
            message[at] ^= 1 << random.u32(..8);
            assert!(server.check(&message, last).is_err(), "byte {at} of {} in round {last}", message.len());
        });
    }

    #[test]
    fn a_repeated_pattern_is_stale() {
        let mut message = [0; 2];
        Contents::Pattern.prepare(&mut message, 4);
        assert_eq!(
            Contents::Pattern.check(&message, 5).unwrap_err(),
            "invalid data: byte 1 is 0x05, not 0x06"
        );
    }
}
