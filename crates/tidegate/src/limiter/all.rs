//! Several direct calls that pass or fail together.

use std::fmt;

use tidegate_core::{ConfigError, Op};

use super::{
    admission::{Admission, Asker},
    current::Current,
    decision::{Admitted, Decision},
    error::{Error, admitted},
    permit::Permit,
    query::Query,
    receipt::Receipt,
};

/// Bounds the time for which one call holds a store.
const MOST_QUERIES: usize = 256;

/// Queries that pass or fail together, as a layer's rules do; see [`Limiter::all`].
///
/// # Errors
///
/// Those of a [`Query`]. It is also an error to give no query, more than 256, a query of another
/// limiter, or the same rule and key twice.
///
/// [`Limiter::all`]: crate::Limiter::all
#[must_use = "the queries do nothing until they are run and awaited"]
pub struct All(Result<Admission, Error>);

impl All {
    pub(super) fn new<'a>(limiter: &Current, queries: impl IntoIterator<Item = Query<'a>>) -> Self {
        Self(gather(limiter, queries))
    }

    /// Charges every cost if all of them fit, and gives the tightest decision. A refusal is an `Ok`.
    ///
    /// # Errors
    ///
    /// Those of [`All`].
    pub async fn check(self) -> Result<Decision, Error> {
        let mut admission = self.0?;
        admission.refuse_permits()?;
        let decided = admission.decide(Op::Charge).await;
        admission.conclude(Op::Charge, decided)
    }

    /// Charges every cost, or none if one is refused.
    ///
    /// # Errors
    ///
    /// A refusal, and those of [`All`].
    pub async fn limit(self) -> Result<Admitted, Error> {
        admitted(self.check().await?)
    }

    /// [`All::limit`], with a receipt for each query, in their order.
    ///
    /// # Errors
    ///
    /// A refusal, and those of [`All`].
    pub async fn reserve(self) -> Result<Vec<Receipt>, Error> {
        self.0.as_ref().map_or(Ok(()), Admission::refuse_permits)?;
        Ok(self.hold().await?.1)
    }

    /// [`All::reserve`], with one permit for all the queries on requests in flight; see
    /// [`Query::hold`]. The receipts of those queries correct nothing.
    ///
    /// # Errors
    ///
    /// A refusal, and those of [`All`].
    pub async fn hold(self) -> Result<(Permit, Vec<Receipt>), Error> {
        let mut admission = self.0?;
        Ok((admission.admit(Asker::default()).await?, admission.receipts().collect()))
    }
}

impl fmt::Debug for All {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("All").finish_non_exhaustive()
    }
}

fn gather<'a>(
    limiter: &Current,
    queries: impl IntoIterator<Item = Query<'a>>,
) -> Result<Admission, Error> {
    let invalid = |reason: &str| Err(ConfigError::new("all", reason).into());
    let mut admission = Admission::new(limiter.load());
    for (count, query) in queries.into_iter().enumerate() {
        if !std::ptr::eq(query.question.limiter, limiter) {
            return invalid("a query belongs to another limiter");
        } else if count == MOST_QUERIES {
            return invalid(&format!("it takes at most {MOST_QUERIES} queries"));
        }
        let earlier = admission.demands.len();
        query.question.add_to(&mut admission)?;
        let (earlier, new) = (&admission.demands[..earlier], &admission.demands[earlier]);
        if earlier.iter().any(|known| known.charge.rule == new.charge.rule && known.key == new.key)
        {
            return invalid("two queries have the same rule and key; add up their costs in one");
        }
    }
    if admission.demands.is_empty() { invalid("there is no query") } else { Ok(admission) }
}
