#![doc = include_str!("../README.md")]

mod checkout;
mod checkouts;
mod create;
mod disk;
mod error;
mod folder;
mod git;
mod include;
mod journal;
mod land;
mod merge;
mod ports;
mod succession;

pub use checkout::{Checkout, Stay};
pub use checkouts::Checkouts;
pub use create::Origin;
pub use error::CheckoutError;
pub use land::{LandOptions, Landed, LandedPath, Plan, Trial};
pub use ports::Ports;
