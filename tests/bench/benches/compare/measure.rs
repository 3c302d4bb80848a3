//! Timing.

use std::{
    net::{IpAddr, Ipv4Addr},
    pin::pin,
    sync::Barrier,
    task::{Context, Poll, Waker},
    time::Instant,
};

use crate::Options;

/// One round of one contestant, giving its figure.
pub(crate) type Round<'a> = &'a mut dyn FnMut() -> f64;

pub(crate) fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// Each contestant's median. They take turns, so that a slow moment falls on all alike.
pub(crate) fn medians<const N: usize>(
    options: &Options,
    mut contestants: [Round<'_>; N],
) -> [f64; N] {
    let mut figures = [const { Vec::new() }; N];
    for _ in 0..options.rounds.max(1) {
        figures.iter_mut().zip(&mut contestants).for_each(|(figures, round)| figures.push(round()));
    }
    figures.map(median)
}

/// The `index`th of as many distinct, scattered addresses as there are indexes.
#[inline(always)]
pub(crate) fn address(index: u32) -> IpAddr {
    Ipv4Addr::from(index.wrapping_mul(2_654_435_761)).into()
}

/// What a benchmark loop does: `checks` times on each of `threads`, with a random one of `keys`.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub(crate) keys: u32,
    pub(crate) checks: u32,
    pub(crate) threads: u32,
    /// Whether the checks pass. A loop that finds otherwise is measuring something else.
    pub(crate) passes: bool,
}

impl Load {
    pub(crate) fn hits(options: &Options, keys: u32) -> Self {
        Self { keys, checks: options.checks, threads: 1, passes: true }
    }

    /// Nanoseconds of wall time for each check, over all threads.
    pub(crate) fn time(self, check: impl Fn(u32) -> bool + Sync) -> f64 {
        if self.threads == 1 {
            return self.time_here(check);
        }
        let barrier = Barrier::new(self.threads as usize);
        let on_thread = || {
            barrier.wait();
            self.time_here(&check)
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..self.threads).map(|_| scope.spawn(on_thread)).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).fold(0.0, f64::max)
                / f64::from(self.threads)
        })
    }

    #[inline(never)]
    pub(crate) fn time_here(self, mut check: impl FnMut(u32) -> bool) -> f64 {
        let (mut random, mut passed) = (fastrand::u64(..), 0);
        let started = Instant::now();
        for _ in 0..self.checks {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            passed += u32::from(check((((random >> 32) * u64::from(self.keys)) >> 32) as u32));
        }
        let elapsed = started.elapsed();
        assert_eq!(passed, if self.passes { self.checks } else { 0 }, "checks that passed");
        elapsed.as_nanos() as f64 / f64::from(self.checks)
    }
}

/// Nanoseconds for each of `count` steps, run in order.
pub(crate) fn time_each(count: u32, step: impl FnMut(u32)) -> f64 {
    let started = Instant::now();
    (0..count).for_each(step);
    started.elapsed().as_nanos() as f64 / f64::from(count)
}

/// The output of a future that never has to wait.
#[inline(always)]
pub(crate) fn at_once<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("the future had to wait"),
    }
}
