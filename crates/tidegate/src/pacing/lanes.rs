//! Which lane a request is in.
//!
//! A host starts with one lane. Once a response names a bucket, each of the host's routes has a
//! lane until its own bucket is known, and then shares that bucket's.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use http::{Method, Uri};
use tidegate_core::{Digest, Key, Micros};
use tidegate_store::lock;

use super::{
    advice::Advice,
    dialects::Route,
    lane::{Forward, InFlight, Lane},
};

/// Idle lanes are not swept out while there are fewer lanes than this.
const FIRST_SWEEP: usize = 10_000;
/// The most idle lanes that a sweep keeps for the sake of a wait that they know of.
const MOST_BINDING: usize = 100_000;

/// What a request's lane depends on.
pub(super) struct Target {
    /// The host, or what `key_by` gave.
    pub(super) key: Key,
    pub(super) method: Method,
    pub(super) uri: Uri,
}

#[derive(PartialEq, Eq, Hash)]
enum Part {
    Host,
    Route { template: String },
    Bucket { name: String, resource: String },
}

#[derive(Default)]
pub(super) struct Lanes(Mutex<Table>);

#[derive(Default)]
struct Table {
    lanes: HashMap<(Digest, Part), Arc<Lane>>,
    /// Twice what the last sweep kept, so that sweeps cost a constant for each new lane.
    sweep_at: usize,
}

impl Lanes {
    /// The lane for `target`. A new host may have `probes` calls in flight before it has answered.
    pub(super) fn find(&self, target: &Target, probes: u64, now: Micros) -> Arc<Lane> {
        let key = target.key.digest();
        let host = self.get((key, Part::Host), now, || Lane::new(None, probes));
        let Some(Forward::ToRoutes(buckets)) = host.forward() else { return host };
        let Route { template, resource } = (buckets.route)(&target.method, target.uri.path());
        let route = self.part(&host, (key, Part::Route { template }), now);
        let Some(Forward::ToBucket(name)) = route.forward() else { return route };
        self.part(&host, (key, Part::Bucket { name, resource }), now)
    }

    /// Ends `call`, and tells the lanes that its answer concerns.
    pub(super) fn learn(
        &self,
        target: &Target,
        mut call: InFlight,
        advice: &Advice,
        longest: Micros,
        now: Micros,
    ) {
        let lane = call.lane.clone();
        let host = lane.host.as_ref().unwrap_or(&lane);
        if let Some(wait) = advice.retry_after.filter(|_| advice.is_host_wide) {
            host.hold(wait, longest, now);
        }
        let Some((buckets, name)) = &advice.bucket else {
            return call.answer(&lane, advice, longest, now);
        };
        let key = target.key.digest();
        let Route { template, resource } = (buckets.route)(&target.method, target.uri.path());
        let bucket = self.part(host, (key, Part::Bucket { name: name.clone(), resource }), now);
        // The bucket hears first, so that the calls that are forwarded find its budget.
        call.answer(&bucket, advice, longest, now);
        let route = self.part(host, (key, Part::Route { template }), now);
        route.set_forward(Forward::ToBucket(name.clone()), now);
        host.set_forward(Forward::ToRoutes(buckets), now);
    }

    fn part(&self, host: &Arc<Lane>, id: (Digest, Part), now: Micros) -> Arc<Lane> {
        self.get(id, now, || Lane::new(Some(host.clone()), 1))
    }

    fn get(&self, id: (Digest, Part), now: Micros, new: impl FnOnce() -> Lane) -> Arc<Lane> {
        let mut table = lock(&self.0);
        let lane = table.lanes.entry(id).or_insert_with(|| Arc::new(new())).clone();
        if table.lanes.len() > table.sweep_at.max(FIRST_SWEEP) {
            table.sweep(now);
        }
        lane
    }
}

impl Table {
    fn sweep(&mut self, now: Micros) {
        let mut kept = 0;
        self.lanes.retain(|(_, part), lane| {
            if Arc::strong_count(lane) > 1 {
                return true;
            }
            // A route's lane is the only way to its buckets' waits.
            let is_route = matches!(part, Part::Route { .. }) && lane.forward().is_some();
            let is_needed = is_route || lane.is_binding(now);
            kept += usize::from(is_needed);
            is_needed && kept <= MOST_BINDING
        });
        self.sweep_at = 2 * self.lanes.len();
    }
}
