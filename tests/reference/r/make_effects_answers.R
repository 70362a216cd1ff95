# Writes the answers that test_effects_against_r.py compares with, for the rows of policies.csv.
# Run from the repository's root: Rscript tests/reference/r/make_effects_answers.R
# Needs car, AER, MASS and jsonlite.

library(splines)
invisible(Sys.setlocale("LC_COLLATE", "C"))
policies <- read.csv("tests/reference/r/policies.csv", na.strings = "", stringsAsFactors = TRUE)
reported_rows <- seq(1, nrow(policies), by = 13)

# The mean prediction over `rows`, and its gradient in the coefficients.
compute_mean_prediction <- function(m, rows) {
  frame <- model.frame(delete.response(terms(m)), rows, xlev = m$xlevels)
  x <- model.matrix(delete.response(terms(m)), frame, contrasts.arg = m$contrasts)
  x <- x[, !is.na(coef(m)), drop = FALSE]
  eta <- drop(x %*% na.omit(coef(m))) + if (is.null(model.offset(frame))) 0 else model.offset(frame)
  c(mean(m$family$linkinv(eta)), colMeans(x * m$family$mu.eta(eta)))
}

compute_effect <- function(m, rows, name, level = NULL) {
  predict_at <- function(value) compute_mean_prediction(m, `[[<-`(rows, name, value = value))
  x <- rows[[name]]
  if (is.null(level)) {
    result <- (predict_at(x + 1e-5) - predict_at(x - 1e-5)) / 2e-5
  } else {
    values <- sort(unique(policies[[name]]))
    result <- predict_at(values[rep(level, nrow(rows))]) - predict_at(values[rep(1, nrow(rows))])
  }
  c(result[1], sqrt(result[-1] %*% vcov(m, complete = FALSE) %*% result[-1]))
}

compute_effects <- function(m, rows, numeric_names, factor_names) {
  result <- lapply(setNames(nm = numeric_names), function(name) compute_effect(m, rows, name))
  for (label in names(factor_names)) {
    values <- sort(unique(policies[[factor_names[label]]]))
    level_labels <- if (is.logical(values)) c("False", "True") else values
    for (level in seq_along(values)[-1]) {
      result[[sprintf("%s[%s]", label, level_labels[level])]] <- compute_effect(m, rows, factor_names[label], level)
    }
  }
  result
}

make_case <- function(formula, family, bigglm_arguments, numeric_names, factor_names = c(), weights = NULL, freq = FALSE) {
  row_indices <- if (freq) rep(seq_len(nrow(policies)), policies$freq) else seq_len(nrow(policies))
  d <- policies[row_indices, ]
  d$prior <- if (is.null(weights)) 1 else d[[weights]]
  fit <- function(start) glm(as.formula(formula), family, d, prior, start = start,
                             na.action = na.exclude)
  m <- fit(NULL)
  # Restarts converge fully, where a smaller epsilon would also hide aliasing.
  for (restart in 1:25) m <- fit(replace(coef(m), is.na(coef(m)), 0))
  used <- d[!is.na(fitted(m)) & d$prior > 0, ]
  typical <- lapply(setNames(nm = names(used)), function(name) {
    x <- used[[name]]
    if (is.numeric(x) && !name %in% factor_names) return(mean(x, na.rm = TRUE))
    x[match(names(which.max(table(x))), x)]
  })
  positions <- match(reported_rows, row_indices)
  select_reported <- function(values) unname(values[rownames(d)[positions]])
  link <- suppressWarnings(predict(m, policies[reported_rows, ], se.fit = TRUE))
  has_estimated_dispersion <- !family$family %in% c("poisson", "binomial")
  half_width <- link$se.fit * if (has_estimated_dispersion) qt(0.95, m$df.residual) else qnorm(0.95)
  bounds <- cbind(family$linkinv(link$fit - half_width), family$linkinv(link$fit + half_width))
  types <- c("deviance", "pearson", "response", "working")
  result <- list(
    arguments = c(list(formula = formula), bigglm_arguments, weights = weights, freq_weights = if (freq) "freq"),
    effects = compute_effects(m, used, numeric_names, factor_names),
    at_means = compute_effects(m, as.data.frame(typical), numeric_names, factor_names),
    residuals = lapply(setNames(nm = types), function(type) select_reported(residuals(m, type))),
    interval = cbind(family$linkinv(link$fit), apply(bounds, 1, min), apply(bounds, 1, max))
  )
  # R gives no influence for rows of zero weight, so influence comes from a fit without them.
  d <- used
  m <- fit(replace(coef(m), is.na(coef(m)), 0))
  row_names <- as.character(reported_rows)
  result$influence <- unname(cbind(hatvalues(m)[row_names], cooks.distance(m)[row_names]))
  if (!anyNA(coef(m))) {
    gvif <- suppressWarnings(suppressMessages(car::vif(m)))
    result$gvif <- unname(if (is.matrix(gvif)) gvif[, 1] else gvif)
    rows <- rbind(seq_along(coef(m)) %% 3 - 1, seq_along(coef(m)) %% 2)
    test <- car::linearHypothesis(m, rows, test = if (has_estimated_dispersion) "F" else "Chisq")
    result$wald <- list(rows = rows, answer = unlist(test[2, 3:4], use.names = FALSE))
  }
  if (family$family == "poisson" && is.null(weights)) {
    test <- AER::dispersiontest(m)
    result$overdispersion <- unname(c(test$estimate, test$statistic, test$p.value))
  }
  result
}

name_by_value <- function(...) setNames(nm = c(...))
cases <- list(
  poisson = make_case("count ~ a + b * x + bs(age, df = 5) + log(z) + offset(log(exposure))", poisson(),
                 list(family = "poisson"), c("x", "age", "z"), name_by_value("a", "b")),
  frequencies = make_case("count ~ a * flag + poly(x, 3) + x:z + offset(log(z))", poisson(),
                     list(family = "poisson"), c("x", "z"), name_by_value("a", "flag"), freq = TRUE),
  logit = make_case("cbind(wins, trials - wins) ~ b + ns(age, df = 3):flag + I(x * z^2)", binomial(),
               list(family = "binomial"), c("age", "x", "z"), name_by_value("b", "flag"), "w"),
  probit = make_case("hit ~ 0 + a + scale(x) + sqrt(z) + pmin(age, 40.05)", binomial("probit"),
                list(family = "binomial", link = "probit"), c("x", "z", "age"), name_by_value("a")),
  gamma = make_case("cost ~ factor(grade) + b + x + I(1/z)", Gamma(), list(family = "gamma"),
               c("x", "z"), c(`factor(grade)` = "grade", b = "b"), "w"),
  missing = make_case("y_na ~ b_na + x_na * z", gaussian("log"), list(link = "log"),
                 c("x_na", "z"), name_by_value("b_na"), "w_na"),
  zero_weights = make_case("cost ~ b + x * z", Gamma("log"), list(family = "gamma", link = "log"),
                      c("x", "z"), name_by_value("b"), "w0"),
  shared_column = make_case("y ~ b + ifelse(b == 'petrol', x, x^2) + I(flag * z) + exp(z)", gaussian(),
                       list(), c("x", "z"), name_by_value("b", "flag")),
  aliased = make_case("count ~ a + altitude + x + b", quasipoisson(), list(family = "quasipoisson"),
                 c("x", "altitude"), name_by_value("a", "b"))
)

linear <- lm(y ~ a + x * z, policies, weights = w)
new <- policies[reported_rows, ]
prediction <- predict(linear, new, interval = "prediction", level = 0.9, weights = new$w)
answers <- list(r = R.version.string, rows = reported_rows - 1, cases = cases, prediction = unname(prediction))
jsonlite::write_json(answers, "tests/reference/r/effects_answers.json", digits = I(12), auto_unbox = TRUE, na = "null")
