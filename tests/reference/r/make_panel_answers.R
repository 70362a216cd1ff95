# Writes panel.csv, and the answers that the tests of smooths, GEE and mixed models compare with.
# Run from the repository's root: Rscript tests/reference/r/make_panel_answers.R
# Needs mgcv, geepack, lme4 and jsonlite.

suppressMessages({library(mgcv); library(geepack); library(lme4)})
set.seed(8)
n <- 600
panel <- data.frame(
  x = round(runif(n), 3), z = round(rnorm(n), 2), hour = round(runif(n, 0, 24), 1),
  f = sample(c("a", "b", "c"), n, TRUE), g = sort(c(1:70, sample(64, n - 70, TRUE, 1:64 + 9))),
  h = sample(9, n, TRUE), pair = rep(1:(n / 2), 2), w = round(runif(n, 0.5, 2), 1),
  exposure = round(runif(n, 0.5, 2), 2), row = 1:n
)
panel <- within(panel, {
  top <- g %% 8
  t <- ave(g, g, FUN = function(rows) sort(sample(length(rows) + 3, length(rows))))
  gappy <- ifelse(row %% 17 == 0, NA, z)
  eta <- sin(5 * x) * (1 - (f == "b")) + 0.3 * z + 0.5 * cos(hour * pi / 12) + 0.3 * (f == "c") +
    rnorm(70, 0, 0.6)[g] + rnorm(9, 0, 0.4)[h] + rnorm(8, 0, 0.6)[top + 1]
  y <- round(eta + rnorm(n), 2)
  event <- rbinom(n, 1, plogis(eta))
  twin <- rbinom(n, 1, plogis(0.8 * z - 0.7 + rnorm(n / 2, 0, 2)[pair]))
  wins <- rbinom(n, 6, plogis(eta))
  losses <- 6 - wins + (row %% 2)
  count <- rpois(n, exposure * exp(eta / 2))
  over <- rnbinom(n, 2, mu = exp(1 + eta / 2))
  amount <- round(rgamma(n, 3, 3 / exp(eta / 3)), 3)
  rare <- rbinom(n, 1, plogis(x - 5 + rnorm(n / 2, 0, 2)[pair]))
  rm(eta)
})
write.csv(panel, "tests/reference/r/panel.csv", row.names = FALSE, quote = FALSE, na = "")
panel$f <- factor(panel$f)
prediction_rows <- panel[seq(2, n, by = 34), ]

families <- list(
  gaussian = gaussian, binomial = binomial, poisson = poisson, gamma = Gamma,
  "negative_binomial(2)" = function(link) MASS::negative.binomial(2, link)
)
make_case_builder <- function(fit_model) function(formula, family = "gaussian", link = NULL, weights = NULL, ...) {
  arguments <- list(formula = formula, family = family, link = link, weights = weights)
  r_family <- do.call(families[[family]], as.list(link))
  panel$prior <- if (is.null(weights)) 1 else panel[[weights]]
  result <- fit_model(formula, r_family, panel, ...)
  c(list(asked = Filter(length, c(arguments, result$extra_arguments))), result[names(result) != "extra_arguments"])
}

make_smooth_case <- make_case_builder(function(formula, family, rows) {
  text <- gsub("s\\((\\w+)(?=\\)|, k|, by)", "s(\\1, bs='ps'", formula, perl = TRUE)
  text <- gsub("cyclic=TRUE, knots=c(0, 24)", "bs='cp'", text, fixed = TRUE)
  text <- gsub("(1 | g)", "s(g, bs='re')", text, fixed = TRUE)
  rows$g <- factor(panel$g)
  prediction_rows$g <- rows$g[prediction_rows$row]
  if (startsWith(family$family, "Negative")) family <- negbin(2)
  m <- gam(as.formula(text), family, rows, weights = prior, method = "REML", knots = list(hour = c(0, 24)),
           control = gam.control(epsilon = 1e-11, scale.est = "pearson", newton = list(conv.tol = 1e-10)))
  prediction <- predict(m, prediction_rows, se.fit = TRUE)
  edf <- sapply(m$smooth, function(term) sum(m$edf[term$first.para:term$last.para]))
  list(link = c(prediction$fit), error = c(prediction$se.fit), edf = I(edf), dispersion = m$sig2)
})

make_gee_case <- make_case_builder(function(formula, family, rows, correlation) {
  # Not geeglm(), which numbers the times that occur and so closes the gaps between them.
  frame <- model.frame(as.formula(formula), rows)
  offset <- if (is.null(model.offset(frame))) rep(0, n) else model.offset(frame)
  m <- geese.fit(model.matrix(terms(frame), frame), model.response(frame), rows$g, offset,
                 waves = rows$t, family = family, corstr = sub("\\(.*", "", correlation),
                 control = geese.control(1e-12, 200))
  list(extra_arguments = list(cluster = "g", correlation = correlation), coef = unname(m$beta),
       error = sqrt(diag(m$vbeta)), alpha = sum(m$alpha), dispersion = sum(m$gamma))
})

make_mixed_case <- make_case_builder(function(formula, family, rows) {
  strict_control <- list(rhoend = 1e-9)
  m <- if (family$family == "gaussian") {
    lmer(as.formula(formula), rows, weights = prior, control = lmerControl("bobyqa", optCtrl = strict_control))
  } else {
    control <- glmerControl("bobyqa", optCtrl = strict_control, tolPwrss = 1e-13)
    glmer(as.formula(formula), rows, family, weights = prior, control = control)
  }
  list(coef = I(unname(fixef(m))), error = I(unname(sqrt(diag(as.matrix(vcov(m)))))),
       sd = I(sort(unname(sapply(VarCorr(m), attr, "stddev")))), loglik = c(logLik(m)),
       link = unname(predict(m, prediction_rows)))
})

answers <- list(
  versions = sapply(c("base", "mgcv", "geepack", "lme4"), function(p) format(packageVersion(p)), simplify = FALSE),
  smooths = list(
    make_smooth_case("y ~ s(x) + z + f"),
    make_smooth_case("y ~ s(x, k=20) + s(z, k=5) + s(hour, cyclic=TRUE, knots=c(0, 24))", weights = "w"),
    make_smooth_case("y ~ f + s(x, by=f)"),
    make_smooth_case("y ~ 0 + s(x) + gappy"),
    make_smooth_case("y ~ s(h, k=8) + s(x)"),
    make_smooth_case("y ~ s(x) + z + (1 | g)"),
    make_smooth_case("event ~ s(x) + s(z) + f", "binomial"),
    make_smooth_case("event ~ s(x) + z", "binomial", "probit"),
    make_smooth_case("cbind(wins, losses) ~ f + s(x, by=f)", "binomial"),
    make_smooth_case("count ~ s(x) + s(hour, cyclic=TRUE, knots=c(0, 24)) + offset(log(exposure))", "poisson"),
    make_smooth_case("over ~ s(x) + z", "negative_binomial(2)", "log"),
    make_smooth_case("amount ~ s(x) + z", "gamma", "log", "w"),
    make_smooth_case("amount ~ s(x) + z", "gamma")
  ),
  gee = list(
    make_gee_case("y ~ x + z + f", correlation = "independence"),
    make_gee_case("y ~ x + z + f", correlation = "exchangeable"),
    make_gee_case("y ~ 0 + f + z", correlation = "ar1(t)"),
    make_gee_case("event ~ x + z + f", "binomial", correlation = "exchangeable"),
    make_gee_case("event ~ x + z", "binomial", "probit", correlation = "ar1(t)"),
    make_gee_case("count ~ x * f + offset(log(exposure))", "poisson", correlation = "ar1(t)"),
    make_gee_case("amount ~ x + z", "gamma", "log", correlation = "exchangeable")
  ),
  rare = make_mixed_case("rare ~ x + (1 | pair)", "binomial"),
  mixed = list(
    make_mixed_case("y ~ x + z + f + (1 | g)"),
    make_mixed_case("y ~ gappy + (1 | g) + (1 | h)", weights = "w"),
    make_mixed_case("y ~ 0 + z + (1 | top/g)"),
    make_mixed_case("y ~ 1 + (1 | pair) + (1 | g)"),
    make_mixed_case("event ~ x + z + f + (1 | g)", "binomial"),
    make_mixed_case("twin ~ z + x + (1 | pair)", "binomial"),
    make_mixed_case("twin ~ z + (1 | pair) + (1 | h)", "binomial"),
    make_mixed_case("twin ~ z + (1 | pair)", "binomial", "probit"),
    make_mixed_case("event ~ z + (1 | top/g)", "binomial", "cloglog"),
    make_mixed_case("cbind(wins, losses) ~ z + (1 | g) + (1 | h)", "binomial"),
    make_mixed_case("count ~ z + offset(log(exposure)) + (1 | g) + (1 | h)", "poisson"),
    make_mixed_case("count ~ 0 + f + z + (1 | g)", "poisson", weights = "w"),
    make_mixed_case("over ~ z + (1 | row)", "poisson"),
    make_mixed_case("over ~ z + (1 | row) + (1 | g)", "poisson"),
    make_mixed_case("over ~ z + f + (1 | g)", "negative_binomial(2)", "log")
  )
)
writeLines(jsonlite::toJSON(answers, digits = I(11), auto_unbox = TRUE), "tests/reference/r/panel_answers.json")
