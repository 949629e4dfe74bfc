//! What the workspace's tests share.

#[cfg(feature = "connections")]
pub mod connections;
pub mod counting;
pub mod imitation;
pub mod stub;
pub mod verbs;

/// The running kernel's series, such as `(6, 12)`.
pub fn linux_series() -> (u32, u32) {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap());
    (numbers.next().unwrap(), numbers.next().unwrap())
}
