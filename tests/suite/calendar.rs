//! Calendar quotas.

use std::time::{Duration, SystemTime};

use tidegate::{
    GlobalLimiter, KeyedLimiter, Limiter, ManualClock, Period, Quota, Rule, Rules,
    store::conformance::CALENDAR,
};

use crate::support::{Site, api, assert_bad_field, passes, reload, request, send};

on_each_store!(
    a_rules_file_ends_each_period_where_the_model_does,
    an_anchor_on_the_31st_returns_to_the_31st,
    plans_and_quotas_from_code_bring_their_own_billing_day,
    a_refund_goes_back_to_the_period_that_was_charged,
    a_reload_from_a_window_to_a_period_keeps_what_was_used,
);

/// The seconds since the epoch at a time in UTC.
fn utc(time: &str) -> u64 {
    seconds(humantime::parse_rfc3339_weak(time).unwrap())
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs()
}

fn file(fields: &str) -> Result<Rules, tidegate::ConfigError> {
    Rules::from_toml(&format!("[rules.api]\n{fields}"))
}

async fn a_rules_file_ends_each_period_where_the_model_does(site: Site) {
    for line in CALENDAR.lines() {
        let case: serde_json::Value = serde_json::from_str(line).unwrap();
        let fields = case["rule"].as_object().unwrap().iter();
        let fields: String = fields.map(|(name, value)| format!("{name} = {value}\n")).collect();
        let app = site.app(file(&format!("limit = 1\n{fields}")).unwrap().into_builder());
        let [at, ends] = ["at", "ends"].map(|name| case[name].as_u64().unwrap());
        site.at(at as f64);
        let reset = ends.to_string();
        assert_eq!(send(&app, request("/")).await.limit_remaining_reset(), ["1", "0", &reset]);
        let refusal = send(&app, request("/")).await;
        assert_eq!(refusal.header("retry-after"), (ends - at).to_string(), "{line}");
        site.at(ends as f64);
        assert_eq!(send(&app, request("/")).await.status, 200, "{line}");
    }
}

async fn an_anchor_on_the_31st_returns_to_the_31st(site: Site) {
    // The anchor is a TOML date-time here, not text.
    let rules = file("limit = 9\nperiod = 'month'\nanchor = 2028-01-31T09:00:00").unwrap();
    let limiter = site.limiter(rules.into_builder());
    let mut now = utc("2027-11-15 00:00:00");
    for day in ["2027-11-30", "2027-12-31", "2028-01-31", "2028-02-29", "2028-03-31"] {
        site.at(now as f64);
        let decision = limiter.check("api", "key").await.unwrap();
        now = utc(&format!("{day} 09:00:00"));
        assert_eq!((seconds(decision.reset()), decision.remaining()), (now, 8));
    }
}

async fn plans_and_quotas_from_code_bring_their_own_billing_day(site: Site) {
    let rules = file(
        "limit = 2\nperiod = 'month'\ntime_zone = 'Europe/Berlin'
        plans.larger = { limit = 5 }
        plans.mid-month = { anchor = 2026-01-15 }
        plans.tokyo = { time_zone = 'Asia/Tokyo', period = 'day' }
        plans.hourly = { window = '1h', algorithm = 'fixed-window' }",
    );
    let limiter = site.limiter(rules.unwrap().into_builder());
    site.at(utc("2027-03-10 12:00:00") as f64);
    for (plan, limit, ends) in [
        ("larger", 5, "2027-03-31 22:00:00"),
        ("mid-month", 2, "2027-03-14 23:00:00"),
        ("tokyo", 2, "2027-03-10 15:00:00"),
        ("hourly", 2, "2027-03-10 13:00:00"),
    ] {
        let decision = limiter.query("api", plan).plan(plan).check().await.unwrap();
        assert_eq!((decision.limit(), seconds(decision.reset())), (limit, utc(ends)), "{plan}");
    }
    // More customers than periods are remembered, each with an anchor of its own.
    for customer in 0..1_500 {
        let anchor = format!("2026-06-20T{:02}:{:02}:00", customer / 100, customer % 100 / 2);
        let quota = Quota::calendar(7, Period::Month).unwrap().anchor(&anchor).unwrap();
        let decision = limiter.query("api", customer).quota(quota).check().await.unwrap();
        assert_eq!(seconds(decision.reset()), utc(&anchor.replace("2026-06", "2027-03")));
    }
}

async fn a_refund_goes_back_to_the_period_that_was_charged(site: Site) {
    let limiter = site.limiter(api(Rule::calendar(3, Period::Day)));
    let reserve = async || limiter.query("api", "key").reserve().await.unwrap();
    let (today, late) = (reserve().await, reserve().await);
    today.refund().await.unwrap();
    assert_eq!(passes(&limiter, 5).await, 2);
    site.at(86_400.0);
    assert_eq!(passes(&limiter, 1).await, 1);
    late.refund().await.unwrap();
    assert_eq!(passes(&limiter, 5).await, 2);
}

async fn a_reload_from_a_window_to_a_period_keeps_what_was_used(site: Site) {
    let limiter = site.limiter(api(Rule::fixed_window(5, "30d")));
    assert_eq!(passes(&limiter, 3).await, 3);
    reload(&limiter, api(Rule::calendar(5, Period::Month)));
    assert_eq!(passes(&limiter, 5).await, 2);
    reload(&limiter, api(Rule::calendar(6, Period::Month).anchor("1970-01-20")));
    assert_eq!(passes(&limiter, 5).await, 1);
}

#[test]
fn the_synchronous_limiters_count_by_the_calendar() {
    let clock = ManualClock::new(Duration::from_secs(utc("2027-03-28 12:00:00")));
    let quota = Quota::calendar(1, Period::Week).unwrap().time_zone("europe/berlin").unwrap();
    let keyed = KeyedLimiter::<u8>::builder(quota).clock(clock.clone()).build();
    let global = GlobalLimiter::new(quota).clock(clock.clone());
    for monday in ["2027-03-28 22:00:00", "2027-04-04 22:00:00"] {
        for passes in [true, false] {
            for outcome in [keyed.check(&7).unwrap(), global.check()] {
                assert_eq!((outcome.is_allowed(), seconds(outcome.reset())), (passes, utc(monday)));
            }
        }
        clock.set(Duration::from_secs(utc(monday)));
    }
}

#[tokio::test]
async fn a_day_that_a_zone_skipped_is_no_period() {
    // Samoa went from 29 to 31 December 2011.
    let clock = ManualClock::new(Duration::from_secs(utc("2011-12-30 09:00:00")));
    let rules = api(Rule::calendar(1, Period::Day).time_zone("Pacific/Apia")).build().unwrap();
    let limiter = Limiter::builder(rules).clock(clock.clone()).build();
    for midnight in ["2011-12-30 10:00:00", "2011-12-31 10:00:00"] {
        assert_eq!(seconds(limiter.limit("api", ()).await.unwrap().reset()), utc(midnight));
        clock.set(Duration::from_secs(utc(midnight)));
    }
}

#[test]
fn every_time_and_anchor_has_a_period() {
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..2_000 {
        let zone = rng.choice(["UTC", "Pacific/Kiritimati", "Etc/GMT+12", "Antarctica/Troll"]);
        let anchor = rng.choice(["1970-01-01", "2028-02-29T02:30:00.5", "9999-12-31T23:59:59"]);
        let quota = Quota::calendar(1, rng.choice(Period::ALL).unwrap()).unwrap();
        let quota = quota.time_zone(zone.unwrap()).unwrap().anchor(anchor.unwrap()).unwrap();
        let any = rng.u64(..8_000_000_000_000_000);
        let now = rng.choice([0, 8_000_000_000_000_000, any, any]).unwrap();
        let [start, end, next_end] = quota.period_edges(now).unwrap();
        assert!(start <= now && now < end && end < next_end, "{quota:?} at {now}");
        assert_eq!(quota.period_edges(end).unwrap()[..2], [end, next_end]);
    }
}

#[test]
fn a_mistake_names_its_field() {
    for (fields, field, words) in [
        ("period = 'decade'", "period", "month, year"),
        ("window = '1y'", "window", r#"period = "year""#),
        ("period = 'month'\ntime_zone = 'Europe/Berlim'", "time_zone", "Europe/Berlim"),
        ("period = 'month'\ntime_zone = '+02:00'", "time_zone", "IANA"),
        ("period = 'month'\nanchor = '2026-02-30'", "anchor", "2026-02-30"),
        ("period = 'month'\nanchor = '1969-12-31'", "anchor", "1970"),
        ("period = 'month'\nanchor = 2026-01-31T09:00:00Z", "anchor", "time_zone"),
        ("period = 'month'\nanchor = '2026-01-31T09:00:00+01:00'", "anchor", "time_zone"),
        ("period = 'month'\nanchor = 09:00:00", "anchor", "date"),
        ("period = 'month'\nwindow = '1h'", "window", "period"),
        ("period = 'month'\nalgorithm = 'gcra'", "algorithm", "period"),
        ("window = '1h'\ntime_zone = 'UTC'", "time_zone", "period"),
        ("window = '1h'\nanchor = '2026-01-31'", "anchor", "period"),
        ("window = '1 month'", "window", "feature `calendar`"),
    ] {
        assert_bad_field(&format!("limit = 5\n{fields}"), field, words);
    }
}
