# Writes the synthetic data and R's answers that test_glm_against_r.py compares with.
# Run from the repository's root: Rscript tests/reference/r/make_answers.R
# Needs MASS, statmod and jsonlite.

library(splines)
invisible(Sys.setlocale("LC_COLLATE", "C"))  # bigglm sorts levels by code point
options(warn = 2)  # a fit that R warns about is not a valid reference
output_directory <- "tests/reference/r"
set.seed(20240611)

# ---- Data ----

sample_values <- function(values, n, ...) sample(values, n, replace = TRUE, ...)
insert_missing <- function(x, missing_count) replace(x, sample(length(x), missing_count), NA)

make_policies <- function(n) {
  # Sorted, so that consecutive files hold different levels.
  a <- sort(sample_values(c("West", "east", "north", "south"), n), decreasing = TRUE)
  d <- data.frame(
    a, b = sample_values(c("diesel", "electric", "petrol"), n), flag = runif(n) < 0.4,
    grade = sample_values(c(1, 2, 10, 20), n), zone = paste0(substr(a, 1, 1), sample_values(1:2, n)),
    x = round(runif(n, -1, 1), 2), z = round(runif(n, 0.5, 2), 2),
    age = round(18 + 60 * rbeta(n, 2, 3), 1), exposure = round(runif(n, 0.5, 1.5), 2),
    w = round(runif(n, 0.2, 3), 1), freq = sample_values(0:4, n, prob = c(1, 4, 3, 2, 1)),
    trials = sample_values(1:9, n)
  )
  d$altitude <- c(West = 1.7, east = 0.3, north = 2.9, south = 1.1)[a]
  # Zero weights on a whole level and on the extreme ages move the baseline and the knots.
  d$w0 <- ifelse(a == "West" | d$age > 60 | runif(n) < 0.1, 0, d$w)
  d$x_na <- insert_missing(d$x, 25)
  d$b_na <- insert_missing(d$b, 20)
  d$w_na <- insert_missing(d$w, 10)
  signal <- 0.3 * d$x - 0.15 * d$z + 0.2 * (a == "north") - 0.15 * (d$b == "petrol") +
    0.1 * d$flag + 0.15 * sin(d$age / 9)
  d$y <- round(5 * exp(signal) + rnorm(n, sd = 0.7), 2)
  d$y_na <- insert_missing(d$y, 15)
  d$count <- rnbinom(n, mu = 4 * d$exposure * exp(signal), size = 6)
  d$cost <- round(rgamma(n, 5, 5 / (3 * exp(signal))), 2)
  d$loss <- round(rgamma(n, 2 * rpois(n, 1.5 * exp(signal))), 2)
  d$hit <- rbinom(n, 1, 0.4 * exp(signal))
  d$sold <- d$hit == 1
  d$outcome <- ifelse(d$sold, "lapse", "renew")
  d$wins <- rbinom(n, d$trials, 0.4 * exp(signal))
  d
}

make_postcodes <- function(levels) {
  code <- sample(c(rep(seq_len(levels), 2), sample_values(seq_len(levels), levels)))
  district <- sample_values(1:12, levels)  # scattered, so the aliased postcodes are not simply the last
  x <- round(rnorm(length(code)), 2)
  mu <- exp(2 + 0.2 * x + rnorm(levels, sd = 0.2)[code])
  data.frame(
    postcode = sprintf("p%03d", code), district = LETTERS[district[code]],
    density = round(runif(levels, 1, 9), 1)[code], x,
    count = 1 + rpois(length(code), mu)  # no level of zeros, which would be separated
  )
}

# R fits what it reads back, so both sides start from the same decimal text.
write_and_read <- function(d, name) {
  path <- file.path(output_directory, paste0(name, ".csv"))
  write.csv(d, path, row.names = FALSE, quote = FALSE, na = "")
  read.csv(path, na.strings = "", stringsAsFactors = TRUE)
}

tables <- list(
  policies = write_and_read(make_policies(400), "policies"),
  postcodes = write_and_read(make_postcodes(310), "postcodes")
)

new_rows <- list(
  policies = data.frame(
    a = c("north", "West", "south", "east", "north", "east"),
    b = c("petrol", "diesel", "electric", "petrol", "diesel", "electric"),
    flag = c(TRUE, FALSE, FALSE, TRUE, FALSE, TRUE), grade = c(10, 1, 20, 2, 2, 10),
    zone = c("n2", "W1", "s2", "e1", "n1", "e2"), x = c(0.5, -0.875, 0, 0.935, -0.5, 0.125),
    z = c(1, 0.625, 1.9, 1.5, 0.75, 1.25), exposure = c(1, 0.25, 2, 0.75, 1.5, 0.5),
    age = c(30, 12, 45.55, 85, 50, 21),  # two beyond the boundary knots, two on a break
    altitude = c(2.9, 1.7, 1.1, 0.3, 2.9, 0.3), x_na = c(0.5, NA, 0, 0.9, -0.5, 0.1),
    b_na = c("petrol", "diesel", NA, "petrol", "diesel", "electric"), stringsAsFactors = TRUE
  ),
  postcodes = transform(head(tables$postcodes, 6), x = x + 0.5, count = NULL)
)

# ---- R equivalents of bigglm's families, links and transforms ----

make_link <- function(name, linkfun, linkinv, mu.eta) {
  valideta <- function(eta) TRUE
  structure(mget(c("name", "linkfun", "linkinv", "mu.eta", "valideta")), class = "link-glm")
}

get_r_link <- function(name) {
  switch(name,
    loglog = make_link(
      name, function(mu) -log(-log(mu)), function(eta) exp(-exp(-eta)),
      function(eta) exp(-eta - exp(-eta))
    ),
    negative_inverse = make_link(
      name, function(mu) -1 / mu, function(eta) -1 / eta, function(eta) 1 / eta^2
    ),
    inverse_squared = make.link("1/mu^2"),
    `power(0.3)` = power(0.3),
    make.link(name)
  )
}

get_r_family <- function(text, link) {
  value <- function() as.numeric(gsub(".*\\(|\\)", "", text))
  family <- switch(sub("\\(.*", "", text),
    gamma = , exponential = Gamma(),
    inverse_gaussian = inverse.gaussian(),
    tweedie = statmod::tweedie(value(), link.power = 0),
    negative_binomial = MASS::negative.binomial(value()),
    match.fun(text)()
  )
  link_fields <- c("linkfun", "linkinv", "mu.eta", "valideta")
  if (!is.null(link)) family[link_fields] <- get_r_link(link)[link_fields]
  family
}

# R's predict replays only the outermost transform, so inner ones get their constants here.
age_mean <- mean(tables$policies$age)
age_sd <- sd(tables$policies$age)

# ---- Fitting ----

# glm stops on the deviance, where slow Fisher scoring is still 1e-6 standard errors away,
# and reports the weights of the step before. Restarting to a fixed point corrects both.
fit_to_convergence <- function(x, y, weights, offset, family) {
  control <- glm.control(epsilon = 1e-14, maxit = 200)
  fit <- glm.fit(x, y, weights, offset = offset, family = family, control = list(maxit = 200))
  for (restart in 1:200) {
    previous_eta <- fit$linear.predictors
    fit <- glm.fit(x, y, weights, fit$coefficients, offset = offset, family = family,
                   control = control)
    if (max(abs(fit$linear.predictors - previous_eta)) < 1e-12 * max(abs(previous_eta))) return(fit)
  }
  stop("no convergence")
}

# Unseen levels give NA, as unseen="nan" does. So do rows outside the span of the fitted ones.
compute_linear_predictor <- function(frame, x, coef, new, offset) {
  terms <- delete.response(terms(frame))
  # bs warns beyond its boundary knots, which is what these rows are for.
  rows <- suppressWarnings(model.frame(terms, new, na.action = na.pass))
  fitted_levels <- .getXlevels(terms(frame), frame)
  for (name in names(fitted_levels)) rows[[name]] <- factor(rows[[name]], fitted_levels[[name]])
  design <- model.matrix(terms, rows, contrasts.arg = attr(x, "contrasts"))
  eta <- drop(design %*% replace(coef, is.na(coef), 0)) + offset
  if (anyNA(coef)) {
    is_aliased <- is.na(coef)
    slopes <- qr.coef(qr(x[, !is_aliased, drop = FALSE]), x[, is_aliased, drop = FALSE])
    residuals <- design[, is_aliased, drop = FALSE] - design[, !is_aliased, drop = FALSE] %*% slopes
    eta[which(rowSums(abs(residuals)) > 1e-6)] <- NA
  }
  if (is.null(model.offset(rows))) eta else eta + model.offset(rows)
}

# Runs the steps of glm separately, because a small epsilon also lowers glm's rank tolerance,
# so that it detects no aliasing.
compute_expected <- function(formula, arguments, data, new) {
  evaluate_argument <- function(name, rows, default) {
    text <- arguments[[name]]
    if (is.null(text)) rep(default, nrow(rows)) else eval(str2lang(text), rows)
  }
  family_name <- if (is.null(arguments$family)) "gaussian" else arguments$family
  family <- get_r_family(family_name, arguments$link)

  # Unlike R's subset and zero weights, these remove rows before any transform is fitted.
  data <- data[which(evaluate_argument("where", data, TRUE)), ]
  data <- data[rep(seq_len(nrow(data)), evaluate_argument("freq_weights", data, 1)), ]
  build_frame <- function(rows) {
    do.call(model.frame, list(
      as.formula(formula), rows, weights = evaluate_argument("weights", rows, 1),
      offset = evaluate_argument("offset", rows, 0), drop.unused.levels = TRUE
    ))
  }
  n_dropped <- nrow(data) - nrow(build_frame(data))
  frame <- build_frame(data[!evaluate_argument("weights", data, 1) %in% 0, ])

  x <- model.matrix(terms(frame), frame)
  y <- model.response(frame)
  weights <- model.weights(frame)
  offset <- model.offset(frame)
  pivoted <- qr(x)
  retained <- sort(pivoted$pivot[seq_len(pivoted$rank)])
  fit <- fit_to_convergence(x[, retained, drop = FALSE], y, weights, offset, family)
  nobs <- sum(fit$prior.weights > 0)
  stopifnot(fit$rank == length(retained), max(abs(fit$linear.predictors)) < 15)  # no separation

  null_deviance <- if (attr(terms(frame), "intercept") == 1) {
    fit_to_convergence(x[, 1, drop = FALSE], y, weights, offset, family)$deviance
  } else {
    sum(family$dev.resids(fit$y, family$linkinv(offset), fit$prior.weights))
  }
  has_fixed_dispersion <- grepl("^(binomial|poisson|exponential|negative_binomial)", family_name)
  class(fit) <- c("glm", "lm")
  fit_summary <- summary(fit, dispersion = if (has_fixed_dispersion) 1)
  loglik <- if (family_name == "exponential") {
    structure(sum(dexp(y, 1 / fitted(fit), log = TRUE)), df = fit$rank)
  } else {
    logLik(fit)
  }
  compute_criterion <- function(penalty) -2 * as.numeric(loglik) + penalty * attr(loglik, "df")
  expand_aliased <- function(values) replace(rep(NA_real_, ncol(x)), retained, values)
  coef <- expand_aliased(fit$coefficients)
  eta <- unname(compute_linear_predictor(frame, x, coef, new, evaluate_argument("offset", new, 0)))

  list(
    names = I(colnames(x)), coef = I(coef), std_error = I(expand_aliased(fit_summary$coefficients[, 2])),
    deviance = fit$deviance, null_deviance = null_deviance, dispersion = fit_summary$dispersion,
    loglik = as.numeric(loglik), aic = compute_criterion(2), bic = compute_criterion(log(nobs)),
    nobs = nobs, n_dropped = n_dropped, rank = fit$rank, df_resid = fit$df.residual,
    link = eta, response = replace(eta, !is.na(eta), family$linkinv(eta[!is.na(eta)]))
  )
}

cases <- list()

# `...` holds bigglm.fit's arguments; `r` is R's spelling of the formula, where it differs.
add_case <- function(name, formula, ..., r = formula, data = "policies", columns = NULL) {
  stopifnot(!name %in% names(cases))
  message(name)
  arguments <- list(formula = formula, ...)
  rows <- if (is.null(columns)) tables[[data]] else tables[[data]][columns]
  cases[[name]] <<- list(
    data = data, columns = columns, arguments = arguments, r_formula = r,
    expected = compute_expected(r, arguments, rows, new_rows[[data]])
  )
}

# ---- Families and links ----

# The first case of each family takes its default link.
add_link_cases <- function(family, response, other_links = NULL) {
  formula <- paste(response, "~ x + z + b")
  add_case(family, formula, family = family)
  for (link in other_links) add_case(paste(family, link), formula, family = family, link = link)
}
add_link_cases("gaussian", "y", c("log", "inverse"))
add_link_cases("binomial", "hit", c("probit", "cloglog", "loglog", "cauchit", "log", "identity"))
add_link_cases("poisson", "count", c("identity", "sqrt", "power(0.3)"))
add_link_cases("gamma", "cost", c("log", "identity", "negative_inverse"))
add_link_cases("exponential", "cost", "log")
add_link_cases("inverse_gaussian", "cost", c("inverse", "log", "identity"))
add_link_cases("quasipoisson", "count")
add_link_cases("quasibinomial", "cbind(wins, trials - wins)")
add_link_cases("tweedie(1.5)", "loss", "power(0.3)")
add_link_cases("tweedie(2.5)", "cost")
add_link_cases("negative_binomial(2.0)", "count", c("sqrt", "identity"))

# ---- Weights, offsets, filters, missing values and responses ----

add_case("weights gaussian", "y ~ x + a", weights = "w")
add_case("weights poisson", "count ~ x + a", family = "poisson", weights = "w")
add_case("weights gamma", "cost ~ x + a", family = "gamma", link = "log", weights = "w")
add_case("weights inverse gaussian", "cost ~ x + b", family = "inverse_gaussian", weights = "w")
add_case("weights negative binomial", "count ~ x", family = "negative_binomial(5.0)", weights = "w")
add_case("weights as trials", "I(wins / trials) ~ x + a", family = "binomial", weights = "trials")
add_case("zero weights", "y ~ a + bs(age, df=5) + x_na", weights = "w0")
add_case("frequencies gaussian", "y ~ ns(age, df=4) + scale(x) + poly(z, 2)", freq_weights = "freq")
add_case("frequencies and weights", "cost ~ x + a", family = "gamma", weights = "w",
     freq_weights = "freq")
add_case("frequencies binomial", "cbind(wins, trials - wins) ~ x + a", family = "binomial",
     freq_weights = "freq")
add_case("offset term", "count ~ x + a + offset(log(exposure))", family = "poisson")
add_case("offset term and argument", "loss ~ x + offset(log(exposure))", family = "tweedie(1.3)",
     offset = "z / 10", weights = "w * exposure")
add_case("offset gaussian", "y ~ x + b", offset = "z")
add_case("offset probit", "hit ~ x", family = "binomial", link = "probit", offset = "z / 4")
add_case("offset without intercept", "count ~ 0 + x + z + offset(log(exposure))", family = "poisson")
add_case("intercept only", "count ~ 1", family = "poisson", offset = "log(exposure)")
add_case("where", "count ~ a + bs(age, df=5)", family = "poisson", where = "age >= 25 & a != 'West'")
add_case("where on missing values", "y ~ z + a", where = "x_na > -0.5 & !(grade %in% c(2, 20))")
add_case("missing values", "y_na ~ x_na + b_na", weights = "w_na")
add_case("missing values and learning", "y_na ~ bs(age, df=5) + scale(x_na) + poly(z, 2)")
add_case("missing values filled", "y ~ ifelse(is.na(x_na), 0, x_na) + is.na(x_na)")
add_case("missing offset", "count ~ z + offset(x_na / 4)", family = "poisson")
add_case("cbind with weights", "cbind(wins, trials - wins) ~ x + a", family = "binomial",
     link = "cloglog", weights = "grade")
add_case("boolean response", "sold ~ x + a", family = "binomial")
add_case("text response", "outcome ~ x + a", family = "binomial")
add_case("transformed response", "log(cost) ~ log(z) + I(x^2) + sqrt(age) + pmin(age, 40)")

# ---- Coding ----

add_case("crossing", "count ~ a * b", family = "poisson")
add_case("term order", "y ~ x:b + z:x + b + z + x")
add_case("nesting", "y ~ a / b")
add_case("nested slopes", "y ~ a / (x + z)")
add_case("in as an operator", "y ~ a + b %in% a")
add_case("in as a function", "y ~ x + I(a %in% c('east', 'West')) + I(grade %% 4)")
add_case("power and removal", "y ~ (x + a + flag)^2 - x:a")
add_case("dot", "y ~ . - z", columns = c("b", "y", "x", "z", "flag"))
add_case("cells without margins", "y ~ a:b")
add_case("cells without intercept", "count ~ 0 + a:b", family = "poisson")
add_case("slopes without margins", "y ~ x:a")
add_case("second margin only", "y ~ b + a:b")
add_case("three-way", "y ~ a * b * flag")
add_case("three-way with a slope", "cost ~ x * b * flag", family = "gamma", link = "log")
add_case("three-way without margins", "y ~ b + b:flag + x:b:flag + a:z")
add_case("empty cells", "y ~ a * b", where = "!(a == 'east' & b == 'petrol')")
add_case("empty baseline cell", "y ~ a * b", where = "!(a == 'West' & b == 'diesel')")
add_case("no intercept", "hit ~ x + a + b - 1", family = "binomial")
add_case("no intercept boolean", "y ~ 0 + flag + x:b")
add_case("numeric levels", "y ~ factor(grade) + x")
add_case("sum contrasts", "y ~ C(a, contrast='sum') * x + C(b, contrast='sum')",
     r = "y ~ C(a, contr.sum) * x + C(b, contr.sum)")
add_case("sum contrasts crossed", "count ~ C(a, contrast='sum') * C(b, contrast='sum')",
     family = "poisson", r = "count ~ C(a, contr.sum) * C(b, contr.sum)")
add_case("ref", "y ~ C(a, ref='north') + C(grade, ref=10)",
     r = "y ~ relevel(a, 'north') + relevel(factor(grade), '10')")
add_case("levels", "y ~ C(b, levels=['petrol', 'diesel', 'electric']) * x",
     r = "y ~ factor(b, c('petrol', 'diesel', 'electric')) * x")
add_case("cut", "y ~ cut(age, c(0, 30, 50, 100)) + cut(grade, c(1, 2, 20), include.lowest=TRUE)")
add_case("cut closed on the left", "y ~ cut(age, c(-Inf, 30, 50, Inf), right=FALSE) * x")

# ---- Stateful transforms ----

add_case("bs", "count ~ a + bs(age, df=6) + offset(log(exposure))", family = "poisson")
add_case("bs degree", "y ~ bs(age, df=4, degree=1) + bs(x, degree=2) + bs(z)")
add_case("bs knots", "y ~ bs(age, knots=c(30, 45), Boundary.knots=c(15, 80))")
add_case("bs intercept", "y ~ 0 + bs(age, df=6, intercept=TRUE)")
add_case("bs by factor", "y ~ b * bs(age, df=4)")
add_case("ns", "hit ~ ns(age, df=4) + ns(x, 1)", family = "binomial")
add_case("ns knots", "y ~ 0 + ns(age, knots=c(30, 45), Boundary.knots=c(22, 60), intercept=TRUE)")
add_case("ns inside boundary knots", "y ~ ns(age, df=4, Boundary.knots=c(25, 55))")
add_case("poly", "y ~ poly(age, 3) + poly(x, degree=2) * poly(z, 2, raw=TRUE)")
add_case("scale and center", "y ~ scale(age) * center(z) + scale(x, center=FALSE)",
     r = "y ~ scale(age) * scale(z, scale=FALSE) + scale(x, center=FALSE)")
add_case("nested transforms", "y ~ bs(scale(age), df=5) + ns(log(z), df=3) + poly(exp(x), 2)",
     r = "y ~ bs((age - age_mean) / age_sd, df=5) + ns(log(z), df=3) + poly(exp(x), 2)")
add_case("transforms inside arithmetic", "y ~ scale(center(age)^2) + I(scale(age)^3)",
     r = "y ~ scale((age - age_mean)^2) + I(((age - age_mean) / age_sd)^3)")

# ---- Aliasing ----

add_case("aliased sum", "count ~ x + I(2 * x - z) + z + b", family = "poisson")
add_case("aliased constant", "y ~ grade + x", where = "grade == 10")
add_case("aliased spline", "y ~ age + bs(age, df=5)")
add_case("aliased coarse then fine", "y ~ a + x + zone")
add_case("aliased fine then coarse", "y ~ zone + x + a")
add_case("aliased covariate then factor", "hit ~ altitude + a + x", family = "binomial")
add_case("aliased factor then covariate", "hit ~ a + altitude + x", family = "binomial")

add_many_level_case <- function(name, formula) {
  add_case(paste("many levels", name), formula, family = "poisson", data = "postcodes")
}
add_many_level_case("coarse then fine", "count ~ district + postcode + x")
add_many_level_case("fine then coarse", "count ~ postcode + district + x")
add_many_level_case("covariate then factor", "count ~ density + x + postcode")
add_many_level_case("factor then covariate", "count ~ postcode + density + x")

# ---- Output: one case a line, so that a change shows as a small diff ----

# jsonlite stops at 15 digits, and a double needs 17.
format_doubles <- function(x) {
  text <- paste(ifelse(is.na(x), "null", sprintf("%.17g", x)), collapse = ",")
  structure(if (length(x) > 1 || inherits(x, "AsIs")) sprintf("[%s]", text) else text,
            class = "json")
}
json <- function(x) {
  jsonlite::toJSON(x, digits = NA, auto_unbox = TRUE, na = "null", null = "null",
                   dataframe = "columns", json_verbatim = TRUE)
}
for (name in names(cases)) {
  expected <- cases[[name]]$expected
  cases[[name]]$expected <- lapply(expected, function(x) if (is.double(x)) format_doubles(x) else x)
}
writeLines(
  c(
    sprintf('{"r_version":%s,', json(R.version.string)),
    sprintf('"new_rows":%s,', json(new_rows)),
    '"cases":{',
    paste(sprintf('"%s":%s', names(cases), sapply(cases, json)), collapse = ",\n"),
    "}}"
  ),
  file.path(output_directory, "answers.json")
)
