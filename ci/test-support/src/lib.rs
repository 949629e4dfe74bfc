//! What the workspace's tests share.

#[cfg(feature = "connections")]
pub mod connections;
pub mod counting;
pub mod imitation;
pub mod stub;
pub mod verbs;
