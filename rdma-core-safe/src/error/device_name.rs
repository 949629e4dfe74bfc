//! Device names in two bytes, so that errors and completions carry them without growing or allocating.

use parking_lot::RwLock;

/// Every name that this process has met. Each is leaked once, however often its device is opened.
static NAMES: RwLock<Vec<&'static str>> = RwLock::new(Vec::new());

/// A place in `NAMES`, or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceName(u16);

impl DeviceName {
    pub(crate) const NONE: Self = Self(u16::MAX);

    pub(crate) fn new(name: &str) -> Self {
        let mut names = NAMES.write();
        let index = names.iter().position(|&known| known == name).unwrap_or(names.len());
        if index == names.len() && index != usize::from(Self::NONE.0) {
            names.push(String::from(name).leak());
        }
        Self(index as u16)
    }

    pub(super) fn get(self) -> Option<&'static str> {
        NAMES.read().get(usize::from(self.0)).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_kept_once() {
        let [first, other, again] = ["mlx5_0", "mlx5_1", "mlx5_0"].map(DeviceName::new);
        assert_eq!(first, again);
        assert_eq!(
            [first, other, DeviceName::NONE].map(DeviceName::get),
            [Some("mlx5_0"), Some("mlx5_1"), None]
        );
    }
}
