//! The ops that have several results: scans and host ops, as `Loop`, `If` and the operators that derive sizes.

use super::file::{Attribute, Body, Value};
use super::{Frame, Source, Writer, axis, borrowed, held};
use crate::error::{Result, bail};
use crate::graph::{Dag, Extern, Host, HostKind, NodeData, NodeId, Op, ScanId};
use crate::tensor::{DType, Dim, Shape};

impl Writer {
    /// `results` has each `Result` node of `id` that is needed, with its number.
    pub(super) fn with_results(
        &mut self,
        source: &mut Source<'_>,
        id: NodeId,
        results: &[(NodeId, usize)],
    ) -> Result<()> {
        let names = match source.dag[id].op {
            Op::Scan { scan, steps, carries } => self.scan(source, id, (scan, steps, carries), results)?,
            Op::Host(ref host) => {
                let names = self.host(source, id, host)?;
                names.iter().zip(&host.results).for_each(|(name, (_, shape))| self.learn_sizes(name, shape));
                let zero = self.integers([0]);
                host.binds
                    .iter()
                    .for_each(|name| _ = self.frame.sizes.entry(Dim::named(name)).or_insert(zero.clone()));
                names
            }
            _ => unreachable!("no other op has results"),
        };
        for &(result, number) in results {
            // After no steps, a runtime cannot tell the shape of what a loop emits.
            let name = self.reshape(&names[number], &source.dag[result].shape)?;
            source.names.insert(result, name);
        }
        Ok(())
    }

    fn scan(
        &mut self,
        source: &Source<'_>,
        id: NodeId,
        (scan, steps, carries): (ScanId, Dim, usize),
        results: &[(NodeId, usize)],
    ) -> Result<Vec<String>> {
        let (dag, operands, scope) = (source.dag, &source.dag[id].operands, self.frame.scope);
        let [step, goes_on] = [DType::I64, DType::Bool].map(|dtype| Value {
            name: self.fresh(),
            dtype,
            shape: Some(Shape::default()),
        });
        let named = |id: NodeId| value(source.names[&id].clone(), &dag[id]);

        // The elements have had their names since the body began, and are gathered at its start.
        let inner = self.frame.operators.remove(&Some(scan)).unwrap_or_default();
        self.frame.scope = Some(scan);
        for element in
            dag.ids().filter(|id| dag[*id].op == Op::Element(scan) && source.names.contains_key(id))
        {
            self.push(
                "Gather",
                &[source.operand(element, 0), &step.name],
                vec![source.names[&element].clone()],
                [axis(0)],
            );
        }
        self.frame.operators.entry(Some(scan)).or_default().extend(inner);
        let count = operands.len() - carries;
        let given = Vec::from_iter(
            (0..count).filter(|&number| number < carries || results.iter().any(|it| it.1 == number)),
        );
        let outputs = [Value { name: goes_on.name.clone(), shape: None, ..goes_on }]
            .into_iter()
            .chain(given.iter().map(|number| named(operands[carries + number])));
        let outputs = outputs.map(|output| self.owned(output)).collect();
        let inputs =
            [step, goes_on].into_iter().chain(operands[..carries].iter().map(|&id| named(id))).collect();
        let body =
            Body { inputs, operators: self.frame.operators.remove(&Some(scan)).unwrap_or_default(), outputs };

        self.frame.scope = scope;
        let (steps, always) = (self.scalar_size(steps)?, self.scalar(DType::Bool, 1));
        let inputs = [&steps[..], &always]
            .into_iter()
            .chain(operands[..carries].iter().map(|&carry| source.operand(carry, 0)));
        let names = Vec::from_iter((0..count).map(|_| self.fresh()));
        self.push(
            "Loop",
            &Vec::from_iter(inputs),
            given.iter().map(|&number| names[number].clone()).collect(),
            [("body", Attribute::Body(body))],
        );
        Ok(names)
    }

    /// A subgraph's output must be made in it, and be no other output.
    fn owned(&mut self, value: Value) -> Value {
        Value { name: self.op("Identity", &[&value.name]), ..value }
    }

    fn host(&mut self, source: &Source<'_>, id: NodeId, host: &Host) -> Result<Vec<String>> {
        let operands = Vec::from_iter(source.dag[id].operands.iter().map(|id| source.names[id].clone()));
        let results = Vec::from_iter(host.results.iter().map(|_| self.fresh()));
        match &host.kind {
            HostKind::Call(segment) => return self.body(segment, &operands),
            HostKind::Extern(Extern::Size) => {
                let (size, zero) = (self.reshape(&operands[0], &[Dim::ONE])?, self.integers([0]));
                let (shape, filler) =
                    (self.op_with("Concat", &[&size, &zero], [axis(0)]), self.scalar(held(DType::U8), 0));
                return Ok(vec![self.op("Expand", &[&filler, &shape])]);
            }
            HostKind::Extern(Extern::NonZero) => {
                let columns = self.op("NonZero", &[&operands[0]]);
                return Ok(vec![self.op("Transpose", &[&columns])]);
            }
            HostKind::Extern(op) => bail!(Unsupported, "writing {op:?} to ONNX"),
            HostKind::If([a, b]) => {
                let (first, second) = operands[1..].split_at(a.inputs.len());
                let [a, b] = [self.subgraph(a, Vec::new(), first)?, self.subgraph(b, Vec::new(), second)?]
                    .map(Attribute::Body);
                self.push("If", &[&operands[0]], results.clone(), [("then_branch", a), ("else_branch", b)]);
            }
            HostKind::While { body, carries } => {
                let counters = [DType::I64, DType::Bool].map(|dtype| (dtype, Some(Shape::default())));
                let inputs = counters
                    .into_iter()
                    .chain(body.inputs[..*carries].iter().map(|port| (held(port.dtype), None)));
                let inputs =
                    Vec::from_iter(inputs.map(|(dtype, shape)| Value { name: self.fresh(), dtype, shape }));
                let arguments = inputs[2..]
                    .iter()
                    .map(|it| &it.name)
                    .chain(&operands[1 + carries..])
                    .cloned()
                    .collect::<Vec<_>>();
                let body = Attribute::Body(self.subgraph(body, inputs, &arguments)?);
                self.push(
                    "Loop",
                    &[&[""], &borrowed(&operands[..=*carries])[..]].concat(),
                    results.clone(),
                    [("body", body)],
                );
            }
        }
        Ok(results)
    }

    /// A body with these `inputs` of its own, on `arguments`, which may be among those.
    fn subgraph(&mut self, dag: &Dag, inputs: Vec<Value>, arguments: &[String]) -> Result<Body> {
        let own = Frame { sizes: self.frame.sizes.clone(), ..Frame::default() };
        let outer = std::mem::replace(&mut self.frame, own);
        arguments.iter().zip(&dag.inputs).for_each(|(name, port)| self.learn_sizes(name, &port.shape));
        let names = self.body(dag, arguments)?;
        let outputs = names
            .into_iter()
            .zip(&dag.outputs)
            .map(|(name, (_, id))| self.owned(value(name, &dag[*id])))
            .collect();
        let operators = std::mem::replace(&mut self.frame, outer).operators.remove(&None).unwrap_or_default();
        Ok(Body { inputs, operators, outputs })
    }
}

fn value(name: String, node: &NodeData) -> Value {
    Value { name, dtype: held(node.dtype), shape: None }
}
