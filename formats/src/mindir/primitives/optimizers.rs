//! Optimisers. Each writes its weight and its own running values, which are its first inputs.

use stepwell_components::Result;
use stepwell_graph::compose::Expr;

use super::activations::step;
use super::{Node, Table};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("SGD", sgd)
        .one("ApplyGradientDescent", |node| {
            node.write(0, node.operand(0)? - node.scalar(1)? * node.operand(2)?)
        })
        .one("ApplyMomentum", |node| {
            let ([weight, velocity, _, gradient], [rate, momentum]) =
                (node.operands()?, scalars(node, [2, 4])?);
            let velocity = node.write(1, velocity * momentum + gradient)?;
            let change =
                if node.flag("use_nesterov")? { velocity * momentum + gradient } else { velocity };
            node.write(0, weight - change * rate)
        })
        .many("Adam", |node| {
            let ([weight, mean, square], gradient) = (node.operands()?, node.operand(9)?);
            let (rate, [first, second, epsilon]) =
                (corrected_rate(node, 3)?, scalars(node, [6, 7, 8])?);
            let (mean, square) =
                (average(mean, gradient, first), average(square, gradient.square(), second));
            let change =
                if node.flag("use_nesterov")? { average(mean, gradient, first) } else { mean };
            write_all(node, [weight - change * rate / (square.sqrt() + epsilon), mean, square])
        })
        .many("ApplyAdamWithAmsgradV2", |node| {
            let ([weight, mean, square, peak], gradient) = (node.operands()?, node.operand(10)?);
            let (rate, [first, second, epsilon]) =
                (corrected_rate(node, 4)?, scalars(node, [7, 8, 9])?);
            let (mean, square) =
                (average(mean, gradient, first), average(square, gradient.square(), second));
            let peak = peak.max(square);
            write_all(node, [weight - mean * rate / (peak.sqrt() + epsilon), mean, square, peak])
        })
        .many("AdamWeightDecay", |node| {
            let ([weight, mean, square], gradient) = (node.operands()?, node.operand(8)?);
            let [rate, first, second, epsilon, decay] = scalars(node, [3, 4, 5, 6, 7])?;
            let (mean, square) =
                (average(mean, gradient, first), average(square, gradient.square(), second));
            write_all(
                node,
                [weight - (mean / (square.sqrt() + epsilon) + weight * decay) * rate, mean, square],
            )
        })
        .many("ApplyAdaMax", |node| {
            let ([weight, mean, peak], gradient) = (node.operands()?, node.operand(8)?);
            let [power, rate, first, second, epsilon] = scalars(node, [3, 4, 5, 6, 7])?;
            let (mean, peak) =
                (average(mean, gradient, first), (peak * second).max(gradient.abs()));
            write_all(node, [weight - mean * (rate / (1.0 - power)) / (peak + epsilon), mean, peak])
        })
        .many("ApplyAdagrad", |node| {
            let [weight, total, _, gradient] = node.operands()?;
            let total = if node.flag("update_slots")? { total + gradient.square() } else { total };
            write_all(node, [weight - gradient * node.scalar(2)? / (total + 1e-8).sqrt(), total])
        })
        .many("ApplyAdadelta", |node| {
            let ([weight, square, moved], gradient) = (node.operands()?, node.operand(6)?);
            let [rate, decay, epsilon] = scalars(node, [3, 4, 5])?;
            let square = average(square, gradient.square(), decay);
            let change = (moved + epsilon).sqrt() / (square + epsilon).sqrt() * gradient;
            write_all(
                node,
                [weight - change * rate, square, average(moved, change.square(), decay)],
            )
        })
        .many("ApplyRMSProp", |node| {
            let [weight, square, velocity, _, gradient] = node.operands()?;
            let [rate, decay, momentum, epsilon] = scalars(node, [3, 5, 6, 7])?;
            let square = average(square, gradient.square(), decay);
            let velocity = velocity * momentum + gradient * rate / (square + epsilon).sqrt();
            write_all(node, [weight - velocity, square, velocity])
        })
        .many("ApplyCenteredRMSProp", |node| {
            let [weight, mean, square, velocity, gradient] = node.operands()?;
            let [rate, decay, momentum, epsilon] = scalars(node, [5, 6, 7, 8])?;
            let (mean, square) =
                (average(mean, gradient, decay), average(square, gradient.square(), decay));
            let velocity =
                velocity * momentum + gradient * rate / (square - mean.square() + epsilon).sqrt();
            write_all(node, [weight - velocity, mean, square, velocity])
        });
}

fn scalars<'c, const N: usize>(node: &Node<'c>, positions: [usize; N]) -> Result<[Expr<'c>; N]> {
    let scalars =
        positions.iter().map(|&position| node.scalar(position)).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| scalars[index]))
}

fn write_all<'c, const N: usize>(node: &Node<'c>, values: [Expr<'c>; N]) -> Result<Vec<Expr<'c>>> {
    values.into_iter().enumerate().map(|(position, value)| node.write(position, value)).collect()
}

/// A running average that keeps `decay` of what it was.
fn average<'c>(old: Expr<'c>, new: Expr<'c>, decay: Expr<'c>) -> Expr<'c> {
    old + (new - old) * (1.0 - decay)
}

/// Adam's rate, which follows the powers of its two decays among the inputs.
fn corrected_rate<'c>(node: &Node<'c>, position: usize) -> Result<Expr<'c>> {
    let [first, second, rate] = scalars(node, [position, position + 1, position + 2])?;
    Ok(rate * (1.0 - second).sqrt() / (1.0 - first))
}

/// The last input is positive until the velocity has its first value, which is not damped.
fn sgd<'c>(node: &Node<'c>) -> Result<Expr<'c>> {
    let ([weight, gradient, _, velocity, _, is_fresh], [rate, momentum]) =
        (node.operands()?, scalars(node, [2, 4])?);
    let (decay, dampening) =
        (node.float_or("weight_decay", 0.0)?, node.float_or("dampening", 0.0)?);
    let gradient = if decay > 0.0 { gradient + weight * decay } else { gradient };
    let moving = velocity * momentum + gradient * (1.0 - dampening);
    let moving = gradient * step(is_fresh) + moving * (1.0 - step(is_fresh));
    let change = if node.flag("nesterov")? { gradient + moving * momentum } else { moving };

    // While the momentum is a constant, these branches are folded away.
    let pick = |with, without| {
        node.graph.branch(momentum.greater(0), |when| if when { with } else { without })
    };
    node.write(3, pick(moving, velocity))?;
    node.write(5, pick(is_fresh.min(0), is_fresh))?;
    node.write(0, weight - pick(change, gradient) * rate)
}
