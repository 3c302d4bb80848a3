//! The whole limiter against a plain model, over seeded histories of a few customers.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use axum::Router;
use fastrand::Rng;
use tidegate::{
    ErrorKind, Identity, KeyBy, Limiter, Origin, Period, Plan, Query, Quota, RateLimitLayer,
    Receipt, Rule, RulesBuilder, Terms,
};

use super::{since_epoch, utc};
use crate::support::{Site, api, behind, reload, request, send};

on_each_store!(random_histories_agree_with_the_model);

const SEEDS: u64 = 8;
const STEPS: usize = 250;
const KEYS: [&str; 3] = ["ada", "bob", "eve"];
const PLANS: [&str; 6] = ["unknown", "pro", "pro", "daily", "internal", "lapsed"];
const HOUR: u64 = 3_600;
const DAY: u64 = 24 * HOUR;
/// As a limit, this stands for "unlimited".
const UNLIMITED: u32 = u32::MAX;

fn time(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}

fn anchor(day: u32) -> String {
    format!("2026-01-{day:02}")
}

fn maybe<T>(
    rng: &mut Rng,
    choices: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
) -> Option<T> {
    rng.choice(choices).filter(|_| rng.bool())
}

fn with_limit(limit: u32) -> Terms {
    if limit == UNLIMITED { Terms::new().unlimited() } else { Terms::new().limit(limit) }
}

#[derive(Debug)]
struct Override {
    limit: Option<u32>,
    day: Option<u32>,
    until: u64,
}

/// What a reload can change.
#[derive(Debug)]
struct Settings {
    limit: u32,
    day: u32,
    pro_limit: u32,
    overrides: [Option<Override>; KEYS.len()],
}

impl Settings {
    fn random(rng: &mut Rng, now: u64) -> Self {
        let overrides = KEYS.map(|_| {
            let limit =
                rng.choice([None, Some(0), Some(60), Some(500), Some(500), Some(UNLIMITED)]);
            let (day, until) = (maybe(rng, [10, 30]), now + rng.u64(..30 * DAY));
            rng.bool().then_some(Override { limit: limit.unwrap(), day, until })
        });
        Self {
            limit: rng.u32(50..150),
            day: rng.u32(1..4),
            pro_limit: rng.u32(200..400),
            overrides,
        }
    }

    fn plan(&self, name: &str) -> Option<(u32, Period)> {
        match name {
            "pro" => Some((self.pro_limit, Period::Month)),
            "daily" => Some((90, Period::Day)),
            "internal" => Some((UNLIMITED, Period::Month)),
            "lapsed" => Some((0, Period::Month)),
            _ => None,
        }
    }

    fn rules(&self) -> RulesBuilder {
        let mut rule = Rule::calendar(self.limit, Period::Month)
            .anchor(anchor(self.day))
            .key(KeyBy::extension::<Identity>())
            .plan(|request| *request.extensions.get::<Option<Quota>>().unwrap())
            .cost_with(|request| *request.extensions.get().unwrap());
        for name in PLANS {
            if let Some((limit, period)) = self.plan(name) {
                rule = rule.named_plan(name, with_limit(limit).period(period));
            }
        }
        for (key, entry) in KEYS.into_iter().zip(&self.overrides) {
            let Some(Override { limit, day, until }) = *entry else { continue };
            let terms = limit.map_or(Terms::new(), with_limit).until(time(until));
            rule = rule.override_key(key, day.map(anchor).into_iter().fold(terms, Terms::anchor));
        }
        api(rule)
    }

    /// The stack, from the bottom.
    fn terms(&self, customer: &Customer, now: u64) -> Applied {
        let mut terms = Applied {
            key: customer.key,
            limit: self.limit,
            period: Period::Month,
            day: customer.day.unwrap_or(self.day),
            is_in_tokyo: customer.is_in_tokyo,
            origin: Origin::Rule,
        };
        if let Some((limit, period)) = self.plan(customer.plan) {
            terms = Applied { limit, period, origin: Origin::Plan, ..terms };
        }
        if let Some(limit) = customer.from_code {
            let day = customer.day.unwrap_or(1);
            terms = Applied { limit, period: Period::Month, day, origin: Origin::Code, ..terms };
        }
        if let Some(entry) = self.overrides[customer.key].as_ref().filter(|it| now < it.until) {
            let (limit, day) = (entry.limit.unwrap_or(terms.limit), entry.day.unwrap_or(terms.day));
            terms = Applied { limit, day, origin: Origin::Override, ..terms };
        }
        terms
    }
}

/// What the app knows of a customer.
#[derive(Clone, Copy, Debug)]
struct Customer {
    key: usize,
    plan: &'static str,
    day: Option<u32>,
    is_in_tokyo: bool,
    /// The limit of a monthly quota from code.
    from_code: Option<u32>,
}

impl Customer {
    fn random(rng: &mut Rng, key: usize) -> Self {
        let (plan, day) = (rng.choice(PLANS).unwrap(), maybe(rng, [15, 20, 31]));
        let from_code = (rng.u8(..5) == 0).then(|| rng.u32(100..300));
        Self { key, plan, day, is_in_tokyo: rng.bool(), from_code }
    }

    fn plan(&self) -> Plan {
        let plan =
            self.day.iter().fold(Plan::new(self.plan), |it, &day| it.anchor(anchor(day)).unwrap());
        if self.is_in_tokyo { plan.time_zone("Asia/Tokyo").unwrap() } else { plan }
    }

    fn quota(&self) -> Option<Quota> {
        self.from_code.map(|limit| Quota::calendar(limit, Period::Month).unwrap())
    }

    fn query<'a>(&self, limiter: &'a Limiter) -> Query<'a> {
        self.quota()
            .into_iter()
            .fold(limiter.query("api", KEYS[self.key]).plan(self.plan()), Query::quota)
    }
}

/// The terms of one customer at one time.
#[derive(Clone, Copy, Debug)]
struct Applied {
    key: usize,
    limit: u32,
    period: Period,
    day: u32,
    is_in_tokyo: bool,
    origin: Origin,
}

impl Applied {
    /// The first local midnight after `now` at which a period starts.
    fn period_end(&self, now: u64) -> u64 {
        let offset = if self.is_in_tokyo { 9 * HOUR } else { 0 };
        let day_of_month = |days: u64| -> u32 {
            humantime::format_rfc3339(time(days * DAY)).to_string()[8..10].parse().unwrap()
        };
        let starts_period = |&days: &u64| {
            let (day, is_last) = (day_of_month(days), day_of_month(days + 1) == 1);
            self.period == Period::Day || day == self.day || (is_last && day < self.day)
        };
        ((now + offset) / DAY + 1..).find(starts_period).unwrap() * DAY - offset
    }
}

#[derive(Clone, Copy)]
struct Count {
    used: u32,
    end: u64,
}

/// A count for each key and kind of period.
struct Model {
    now: u64,
    counts: HashMap<(usize, Period), Count>,
}

impl Model {
    fn count(&self, terms: &Applied) -> Count {
        let live = self.counts.get(&(terms.key, terms.period)).filter(|it| self.now < it.end);
        live.copied().unwrap_or_else(|| Count { used: 0, end: terms.period_end(self.now) })
    }

    fn add(&mut self, terms: &Applied, amount: u32) {
        if amount > 0 && terms.limit != UNLIMITED {
            let Count { used, end } = self.count(terms);
            self.counts.insert((terms.key, terms.period), Count { used: used + amount, end });
        }
    }

    /// Takes `amount` off the period that ends at `end`.
    fn take_off(&mut self, terms: &Applied, amount: u32, end: u64) {
        let count = self.counts.get_mut(&(terms.key, terms.period));
        if let Some(count) = count.filter(|it| it.end == end && terms.limit != UNLIMITED) {
            count.used = count.used.saturating_sub(amount);
        }
    }

    fn charge(&mut self, terms: &Applied, cost: u32) -> bool {
        let fits = terms.limit > 0 && self.count(terms).used + cost <= terms.limit;
        self.add(terms, if fits { cost } else { 0 });
        fits
    }

    fn settle(&mut self, Reservation { terms, cost, end }: Reservation, actual: u32) {
        self.add(&terms, actual.saturating_sub(cost));
        self.take_off(&terms, cost.saturating_sub(actual), end);
    }
}

struct Reservation {
    terms: Applied,
    cost: u32,
    end: u64,
}

struct History<'a> {
    site: &'a Site,
    rng: Rng,
    settings: Settings,
    customers: [Customer; KEYS.len()],
    limiter: Limiter,
    app: Router,
    model: Model,
    open: Vec<(Receipt, Reservation)>,
    /// How many charges were refused, and how many passed.
    verdicts: [u32; 2],
}

impl<'a> History<'a> {
    fn new(site: &'a Site, seed: u64) -> Self {
        let (mut rng, now) = (Rng::with_seed(seed), since_epoch(utc("2027-12-25")).as_secs());
        let settings = Settings::random(&mut rng, now);
        let customers = std::array::from_fn(|key| Customer::random(&mut rng, key));
        let limiter = site.limiter(settings.rules());
        site.clock.set(Duration::from_secs(now));
        let app = behind(RateLimitLayer::new(limiter.clone()));
        let model = Model { now, counts: HashMap::new() };
        Self {
            site,
            rng,
            settings,
            customers,
            limiter,
            app,
            model,
            open: Vec::new(),
            verdicts: [0; 2],
        }
    }

    async fn step(&mut self, place: &str) {
        let customer = self.rng.choice(self.customers).unwrap();
        let terms = self.settings.terms(&customer, self.model.now);
        let amount = self.rng.u32(..90).saturating_sub(10);
        match self.rng.u8(..20) {
            0 => self.customers[customer.key] = Customer::random(&mut self.rng, customer.key),
            1 => {
                self.settings = Settings::random(&mut self.rng, self.model.now);
                reload(&self.limiter, self.settings.rules());
            }
            2 | 3 => {
                let (now, end) = (self.model.now, self.model.count(&terms).end);
                let times = [now + 1, now + HOUR, now + DAY, now + 3 * DAY, end - 1, end];
                self.model.now = self.rng.choice(times).unwrap();
                self.site.clock.set(Duration::from_secs(self.model.now));
            }
            4 => {
                customer.query(&self.limiter).credit(amount).await.unwrap();
                self.model.take_off(&terms, amount, self.model.count(&terms).end);
            }
            5..10 if !self.open.is_empty() => self.close_a_receipt(amount).await,
            _ => {
                let fits = self.model.charge(&terms, amount);
                self.verdicts[usize::from(fits)] += 1;
                assert_eq!(
                    self.charge(customer, terms, amount).await,
                    fits,
                    "{place}: {amount} of {terms:?}"
                );
            }
        }
        for customer in self.customers {
            self.compare(customer, place).await;
        }
    }

    /// Charges through the layer or reserves, and says whether that passed.
    async fn charge(&mut self, customer: Customer, terms: Applied, cost: u32) -> bool {
        if self.rng.bool() {
            let request = request("/").extension(Identity::new(KEYS[customer.key])).extension(cost);
            let request = request.extension(customer.plan()).extension(customer.quota());
            let status = send(&self.app, request).await.status;
            assert!(matches!(status, 200 | 429), "{status}");
            return status == 200;
        }
        let end = self.model.count(&terms).end;
        let reserved = customer.query(&self.limiter).cost(cost).reserve().await;
        let refusal =
            |kind| assert!(matches!(kind, ErrorKind::Limited | ErrorKind::CostExceedsCapacity));
        let Ok(receipt) = reserved.map_err(|error| refusal(error.kind())) else { return false };
        self.open.push((receipt, Reservation { terms, cost, end }));
        true
    }

    async fn close_a_receipt(&mut self, actual: u32) {
        let (mut receipt, reservation) = self.open.swap_remove(self.rng.usize(..self.open.len()));
        match self.rng.u8(..5) {
            // A plain drop keeps the charge.
            0 => return,
            1 | 2 => receipt.settle(actual).await.unwrap(),
            _ => {
                receipt.settle_on_drop(actual / 2);
                receipt.settle_on_drop(actual);
                drop(receipt);
                self.limiter.flush().await.unwrap();
            }
        }
        self.model.settle(reservation, actual);
    }

    async fn compare(&self, customer: Customer, place: &str) {
        let terms = self.settings.terms(&customer, self.model.now);
        let seen = customer.query(&self.limiter).peek().await.unwrap();
        let context = format!("{place}: {customer:?} under {terms:?}");
        assert_eq!((seen.limit(), seen.origin()), (terms.limit, terms.origin), "{context}");
        if terms.limit == UNLIMITED {
            return assert!(seen.is_allowed(), "{context}");
        }
        let Count { used, end } = self.model.count(&terms);
        let expected = (used.into(), terms.limit.saturating_sub(used), used < terms.limit);
        assert_eq!((seen.used(), seen.remaining(), seen.is_allowed()), expected, "{context}");
        if terms.limit > 0 {
            assert_eq!(seen.reset(), time(end), "{context}");
        }
    }
}

async fn random_histories_agree_with_the_model(site: Site) {
    let (mut refused, mut passed) = (0, 0);
    for seed in 0..SEEDS {
        let mut history = History::new(&site, seed);
        for step in 0..STEPS {
            history.step(&format!("seed {seed}, step {step}")).await;
        }
        (refused, passed) = (refused + history.verdicts[0], passed + history.verdicts[1]);
    }
    assert!(refused > 200 && passed > 200, "{refused} were refused and {passed} passed");
}
