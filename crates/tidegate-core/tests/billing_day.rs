//! A billing day, with the feature `calendar` and without it.

use tidegate_core::BillingDay;

#[test]
#[cfg(feature = "calendar")]
fn it_sets_only_what_it_names_and_only_on_a_calendar_quota()
-> Result<(), tidegate_core::ConfigError> {
    use tidegate_core::{Period, Quota};

    let monthly = |anchor, zone| Quota::calendar(5, Period::Month)?.anchor(anchor)?.time_zone(zone);
    let (rule, nothing) = (monthly("2026-01-05", "Europe/Berlin")?, BillingDay::default());
    let both = nothing.anchor("2026-01-20")?.time_zone("Asia/Tokyo")?;
    for (day, want) in [
        (nothing, rule),
        (nothing.anchor("2026-01-20")?, monthly("2026-01-20", "Europe/Berlin")?),
        (nothing.time_zone("Asia/Tokyo")?, monthly("2026-01-05", "Asia/Tokyo")?),
        (both, monthly("2026-01-20", "Asia/Tokyo")?),
    ] {
        assert_eq!(rule.on_billing_day(&day), want);
    }
    for other in [Quota::token_bucket(7, "1m")?, Quota::in_flight(3)?] {
        assert_eq!(other.on_billing_day(&both), other);
    }
    Ok(())
}

#[test]
fn a_mistake_names_its_field_and_its_cause() {
    let day = BillingDay::default();
    for (made, field) in [(day.anchor("soon"), "anchor"), (day.time_zone("soon"), "time_zone")] {
        let error = made.unwrap_err();
        let cause = if cfg!(feature = "calendar") { "soon" } else { "feature `calendar`" };
        assert_eq!((error.field(), error.to_string().contains(cause)), (field, true), "{error}");
    }
}
