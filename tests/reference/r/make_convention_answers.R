# R's answers on policies.csv for test_conventions.py. Needs glmnet, mgcv and jsonlite.
# Run from the repository's root: Rscript tests/reference/r/make_convention_answers.R
invisible(Sys.setlocale("LC_COLLATE", "C"))
d <- read.csv("tests/reference/r/policies.csv")
d$two <- ifelse(d$b == min(d$b), "first", "other")
x <- model.matrix(~ a + x, d)[, -1]
fold <- seq_len(nrow(d)) %% 3 + 1
answers <- list()

for (response in c("b", "two")) for (ratio in c(1, 0.5, 0)) {
  m <- glmnet::glmnet(x, d[[response]], "multinomial", d$w, alpha = ratio, lambda = c(0.05, 0.01), control = list(thresh = 1e-20, maxit = 1e7))
  answers$nets[[length(answers$nets) + 1]] <- list(response = response, l1_ratio = ratio, probabilities = unname(predict(m, x[1:6, ], s = 0.01, type = "response")[, , 1]))
}
alphas <- glmnet::glmnet(x, d$b, "multinomial", alpha = 0.5)$lambda[1] * 1e-4^((0:5) / 5)
cv <- glmnet::cv.glmnet(x, d$b, family = "multinomial", alpha = 0.5, lambda = alphas, foldid = fold, control = list(thresh = 1e-18, maxit = 1e7))
answers$cv <- list(alphas = alphas, cv_deviance = unname(cv$cvm))

power <- jsonlite::read_json("tests/reference/r/family_answers.json")$tweedie$power
m <- glm(loss ~ a + x + offset(log(exposure)), mgcv::Tweedie(power), d, weights = w, control = list(epsilon = 1e-14, maxit = 100))
answers$tweedie_std_error <- unname(sqrt(diag(summary(m)$cov.scaled)))

jsonlite::write_json(answers, "tests/reference/r/convention_answers.json", digits = 12, auto_unbox = TRUE)
