//! How a split divides one client's connections.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::plan::service::ServiceView;
use crate::plan::split::PortEndpoints;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SplitShare {
    pub service: SmolStr,
    /// As the annotation has it.
    pub share: u16,
    /// Of the new connections, now that Services without a usable endpoint are left out.
    pub percent: f64,
    pub backends: usize,
}

impl ServiceView<'_> {
    pub(super) fn shares(&self, endpoints: &PortEndpoints<'_>, is_local: bool) -> Vec<SplitShare> {
        let (filters, out) = (endpoints.filters(is_local), endpoints.ejected(is_local));
        let mut shares = Vec::from_iter(self.service.split().iter().map(|asked| {
            let part = filters.iter().find(|(part, _)| *part.service == asked.service);
            let members = part.iter().flat_map(|(part, filter)| filter.passing(&part.candidates));
            let backends =
                members.filter(|it| out.iter().all(|out| out.backend != it.backend)).count();
            SplitShare {
                service: asked.service.clone(),
                share: asked.share,
                percent: 0.0,
                backends,
            }
        }));
        let serving = shares.iter_mut().filter(|it| it.backends > 0).collect_vec();
        let total: f64 = serving.iter().map(|it| f64::from(it.share)).sum();
        for it in serving {
            it.percent = (f64::from(it.share) * 10_000.0 / total).round() / 100.0;
        }
        shares
    }
}
