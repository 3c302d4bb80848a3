//! In place of zones.rs when the feature `calendar` is off. No zone is found, so no calendar quota
//! can be made, and nothing that needs one is called.

use super::{Edges, Schedule};
use crate::Micros;

const FEATURE_IS_OFF: &str = "counting by the calendar needs Tidegate's feature `calendar`";

pub(super) fn find(_: &str) -> Result<u32, String> {
    Err(FEATURE_IS_OFF.into())
}

pub(super) fn parse_anchor(_: &str) -> Result<Micros, String> {
    Err(FEATURE_IS_OFF.into())
}

pub(super) fn describe(_: Schedule) -> (String, String) {
    unreachable!("{FEATURE_IS_OFF}")
}

pub(super) fn edges(_: Schedule, _: Micros) -> Edges {
    unreachable!("{FEATURE_IS_OFF}")
}
